//! `Completion` on an executor that polls only when woken.

use std::sync::Arc;
use std::task::{Wake, Waker};

use crate::rig::test;
use crate::support::*;

#[test]
fn it_resolves_after_the_work_before_it_and_ignores_the_work_after() {
    test(|rig| {
        let (stream, done) = (rig.stream(), Flag::default());
        block_on(stream.completion())?;
        rig.slow_fill(&mut stream.queue(), &mut stream.alloc(1)?, 1, SLOW)?;
        done.raise_on(&stream)?;
        let completion = stream.completion();
        let gate = Gate::hold(&stream)?;
        on_another_thread(|| block_on(completion))?;
        assert!(done.is_raised());
        gate.open();
        Ok(())
    });
}

#[test]
fn while_pending_it_makes_no_call_and_then_wakes_only_its_latest_waker() {
    test(|rig| {
        let stream = rig.stream();
        let ((old, old_rings), (new, new_rings)) = (waker(), waker());
        let gate = Gate::hold(&stream)?;
        let mut completion = stream.completion();
        let log = calls(|| {
            assert!(is_pending(&mut completion, &old) && is_pending(&mut completion, &new));
            Ok(())
        });
        assert_eq!(log, [""; 0]);
        assert!(new_rings.try_recv().is_err());
        gate.open();
        new_rings.recv_timeout(PATIENCE).unwrap();
        assert!(!is_pending(&mut completion, &new));
        assert_eq!(old_rings.try_iter().chain(new_rings.try_iter()).count(), 0);
        Ok(())
    });
}

#[test]
fn cancelling_it_neither_waits_nor_cancels_the_work() {
    test(|rig| {
        let (stream, done) = (rig.stream(), Flag::default());
        let gate = Gate::hold(&stream)?;
        done.raise_on(&stream)?;
        let (mut polled, unpolled, last) = (
            stream.completion(),
            stream.completion(),
            stream.completion(),
        );
        assert!(is_pending(&mut polled, &waker().0));
        drop((polled, unpolled, stream));
        gate.open();
        block_on(last)?;
        assert!(done.is_raised());
        Ok(())
    });
}

#[test]
fn a_waker_that_panics_does_not_take_the_process_down() {
    struct Panics(Flag);
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            self.0.raise();
            panic!("on purpose");
        }
    }
    test(|rig| {
        let (mut stream, woken) = (rig.stream(), Flag::default());
        let gate = Gate::hold(&stream)?;
        let mut completion = stream.completion();
        assert!(is_pending(
            &mut completion,
            &Waker::from(Arc::new(Panics(woken.clone())))
        ));
        gate.open();
        stream.synchronize()?;
        assert!(woken.is_raised());
        block_on(completion)?;
        assert_usable(rig, &mut stream)
    });
}
