//! The tracker's steps grow no faster than the job. No CUDA is called.

use std::sync::Arc;

use super::tracker::{Requester, Slot};
use super::{Device, ExecOrdering, Points, Timeline};
use crate::track::{Access, Span, Usage, assert_linear, steps_of};

fn lines() -> [Arc<Timeline>; 2] {
    let device = Device::detached();
    [(); 2].map(|()| Timeline::new(device, std::ptr::null_mut(), None))
}

/// Does for an eager operation what `Device::issue` does, and returns how many streams it waits for.
fn issue(slot: &mut Slot, line: &Arc<Timeline>, seq: usize, span: Span, access: Access) -> usize {
    let mut points = Points::new();
    if !slot.continues(line.id(), span, access) {
        slot.conflicts(
            0,
            span,
            access,
            Requester {
                line: Some(line),
                exclusive: false,
            },
            &mut points,
        );
    }
    slot.stamp(line, seq as u64 + 1, span, access);
    points.len()
}

#[test]
fn a_cache_that_is_written_a_page_at_a_time_and_read_whole() {
    for (grows, reader) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
        assert_linear(|size| {
            let (mut slot, lines) = (Slot::default(), lines());
            for page in 0..size {
                let cache = Span::new(0, if grows { page + 1 } else { size });
                issue(
                    &mut slot,
                    &lines[0],
                    2 * page,
                    Span::new(page, 1),
                    Access::Write,
                );
                assert_eq!(
                    issue(&mut slot, &lines[reader], 2 * page + 1, cache, Access::Read),
                    reader
                );
            }
        });
    }
}

#[test]
fn many_execs_on_one_buffer() {
    for access in [Access::Read, Access::Write] {
        assert_linear(|size| {
            let (mut slot, [line, _], span) = (Slot::default(), lines(), Span::new(0, 8));
            let execs = Vec::from_iter((0..size).map(|_| Arc::new(ExecOrdering::on(&line))));
            for (seq, exec) in execs.iter().enumerate() {
                slot.conflicts(
                    0,
                    span,
                    access,
                    Requester {
                        line: Some(&line),
                        exclusive: false,
                    },
                    &mut Points::new(),
                );
                slot.add_exec(exec, &Usage::of([(span, access)]), line.id());
                issue(&mut slot, &line, seq, Span::new(seq % 2, 4), Access::Write);
            }
            for exec in &execs {
                slot.withdraw(exec, None);
            }
        });
    }
}

#[test]
fn many_execs_on_views_that_lie_apart() {
    for eager_line in [0, 1] {
        assert_linear(|size| {
            let (mut slot, lines) = (Slot::default(), lines());
            let execs = Vec::from_iter((0..size).map(|_| Arc::new(ExecOrdering::on(&lines[0]))));
            // Each also reads a header that they all share.
            let (header, view) = (Span::new(0, 8), |nth: usize| Span::new(8 + 8 * nth, 8));
            for (nth, exec) in execs.iter().enumerate() {
                let usage = Usage::of([(header, Access::Read), (view(nth), Access::Write)]);
                slot.add_exec(exec, &usage, lines[0].id());
            }
            for nth in 0..size {
                issue(&mut slot, &lines[eager_line], 2 * nth, header, Access::Read);
                issue(
                    &mut slot,
                    &lines[eager_line],
                    2 * nth + 1,
                    view(nth),
                    Access::Write,
                );
            }
        });
    }
}

#[test]
fn a_panic_slows_waits_only_until_it_is_reported() {
    let [line, _] = lines();
    let wait = || line.device().report_panics(&[line.point(line.issued())]);
    line.device().log_panic(Some((line.id(), 0)), "on purpose");
    assert!(steps_of(|| assert!(wait().is_err())) > 0);
    let later = [line.point(line.issued() + 1)];
    assert_eq!(steps_of(|| line.device().report_panics(&later).unwrap()), 0);
}
