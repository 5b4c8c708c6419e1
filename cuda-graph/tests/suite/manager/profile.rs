//! Timing each node of a launch.

use std::time::Duration;

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, ForeignOptions, ManagerOptions, NodeKind, Profile};
use serde_json::Value;

use super::{Did, did, manager};
use crate::rig::test;
use crate::support::graphs::{HOSTILE, assert_fails, cells, foreign_set, read};

/// The trace, and its events for nodes in the order of issue.
fn parse(profile: &Profile) -> (Value, Vec<Value>) {
    let trace: Value = serde_json::from_str(&profile.to_chrome_trace()).unwrap();
    let mut spans: Vec<_> = trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["ph"] == "X")
        .cloned()
        .collect();
    spans.sort_by_key(|span| span["args"]["node"].as_u64());
    (trace, spans)
}

#[test]
fn a_profile_is_one_real_launch_and_marks_the_critical_path() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let [mut quick, mut slow, mut sum] = cells(&stream, [0; 3]);
        let mut step = |q: &mut Queue<'_>| {
            q.fill(&mut quick, 1)?;
            rig.slow_fill(q.label(HOSTILE), &mut slow, 10, 50)?;
            rig.mix(q, &mut slow, &quick, 1, 0)?;
            rig.mix(q, &mut sum, &slow, 1, 0)
        };
        graphs.run(&0, &stream, &mut step)?;
        let profile = graphs.get(&0).unwrap().profile(&stream)?;
        assert_eq!(did(graphs.run(&0, &stream, &mut step)), Did::Replay);
        assert_eq!((read(&stream, [&sum]), graphs.stats()?.launches), ([33], 3));

        let nodes: Vec<_> = profile
            .nodes
            .iter()
            .map(|node| (&*node.name, node.critical))
            .collect();
        assert_eq!(
            nodes,
            [
                ("fill", false),
                (HOSTILE, true),
                ("mix", true),
                ("mix", true)
            ]
        );
        let slept = Duration::from_millis(49);
        assert!(
            [
                profile.nodes[1].duration,
                profile.nodes[2].start,
                profile.total
            ]
            .iter()
            .all(|&time| time >= slept),
            "{profile:?}"
        );

        let (trace, spans) = parse(&profile);
        let agrees = |micros: &Value, time: Duration| {
            (micros.as_f64().unwrap() - time.as_secs_f64() * 1e6).abs() < 0.001
        };
        assert!(agrees(&trace["otherData"]["overhead_us"], profile.overhead));
        assert_eq!(spans.len(), 4);
        for (span, node) in spans.iter().zip(&profile.nodes) {
            assert_eq!(
                (span["name"].as_str(), span["args"]["critical"].as_bool()),
                (Some(&*node.name), Some(node.critical))
            );
            assert_eq!(
                span["tid"] == spans[1]["tid"],
                node.critical,
                "the critical path has a track of its own"
            );
            assert!(
                agrees(&span["ts"], node.start) && agrees(&span["dur"], node.duration),
                "{span}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_profile_follows_patches_and_times_a_conditional_whole() {
    test(|rig| {
        let stream = rig.stream();
        let [flag, mut x, mut y] = cells(&stream, [1, 0, 0]);
        let (graph, [patched, disabled]) =
            Graph::record_with(&rig.device, Default::default(), |q| {
                let nodes = [q.fill(&mut x, 1)?, q.fill(&mut y, 1)?];
                q.if_then(&flag, |q| rig.add(q, &mut x, 10)).map(|_| nodes)
            })?;
        let exec = graph.instantiate()?;
        exec.set_fill(patched, &mut x, 2)?;
        exec.set_enabled(disabled, false)?;
        let kinds: Vec<_> = exec
            .profile(&stream)?
            .nodes
            .iter()
            .map(|node| node.kind)
            .collect();
        assert_eq!(
            kinds,
            [
                NodeKind::Fill,
                NodeKind::Fill,
                NodeKind::Kernel,
                NodeKind::Conditional
            ]
        );
        assert_eq!(read(&stream, [&x, &y]), [12, 0]);
        Ok(())
    });
}

#[test]
fn an_empty_graph_has_a_valid_trace_and_captured_foreign_work_has_none() {
    test(|rig| {
        let mut stream = rig.stream();
        let empty = Graph::record(&rig.device, |_| Ok(()))?
            .instantiate()?
            .profile(&stream)?;
        assert_eq!((parse(&empty).1.len(), empty.total), (0, Duration::ZERO));
        let [mut x] = cells(&stream, [0]);
        let exec = stream
            .capture(|q| foreign_set(q, ForeignOptions::new(), &mut x, || 1))?
            .instantiate()?;
        assert_fails(
            exec.profile(&stream),
            ErrorKind::Unsupported,
            "Graph::record",
        );
        assert_eq!(read(&stream, [&x]), [0]);
        Ok(())
    });
}
