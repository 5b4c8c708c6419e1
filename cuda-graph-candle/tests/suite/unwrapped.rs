//! What goes wrong without this crate is caught by cuda-graph itself.

use candle_core::{DType, Tensor};
use cuda_graph::prelude::{CaptureStream, Stream};
use cuda_graph::{Error, FindingKind, ForeignOptions};

use crate::encoder;
use crate::support::gpu_tests;

gpu_tests! {
    fn a_bare_capture_of_bert_is_audited_and_a_safe_one_refused(device) {
        let (bert, gpu) = (encoder::load_bert(encoder::MODEL, device)?, cuda_graph::Device::new(0)?);
        let ids = Tensor::ones((1, 16), DType::U32, device)?;
        let forward = || encoder::embed(&bert, &ids, &ids).map(drop);
        forward()?;
        let theirs = device.as_cuda_device()?.cuda_stream();
        let capture = |options| Stream::new(&gpu)?.capture(|q| {
            // SAFETY: the graph is never launched.
            unsafe { q.cudarc_with(options, &theirs, (), |_, ()| Ok(forward()?)) }
        });
        assert!(capture(ForeignOptions::new()).unwrap_err().to_string().contains("allow_pageable"));
        let graph = capture(ForeignOptions::new().allow_pageable(true))?;
        let audit = graph.audit()?;
        let count = |kind| audit.find(kind).map_or(0, |finding| finding.count);
        assert!(count(FindingKind::PageableCopy) > 50 && count(FindingKind::OutsideAllocation) > 100, "{audit}");
        assert!(audit.to_string().contains("Copy before the capture"));
        assert_eq!(count(FindingKind::FreedAllocation), 0);

        let download = Stream::per_thread(&gpu)?.capture(|_| ids.to_vec2::<u32>().map_err(Error::other));
        assert!(download.unwrap_err().to_string().contains("no call declared"));
        let pointed_at = count(FindingKind::OutsideAllocation);
        drop((bert, ids));
        assert_eq!(graph.audit()?.find(FindingKind::FreedAllocation).unwrap().count, pointed_at);
        Ok(())
    }
}
