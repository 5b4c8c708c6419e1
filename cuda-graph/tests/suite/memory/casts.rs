//! Views as other element types, and their addresses.

use cuda_graph::prelude::*;

use crate::rig::{Mode, test};
use crate::support::*;

#[test]
fn work_through_two_types_is_ordered_by_its_bytes_in_every_mode() {
    test(|rig| {
        for mode in Mode::ALL {
            let (mut stream, mut out) = (rig.stream(), PinnedBuffer::<u8>::new(&rig.device, 8)?);
            mode.run(&mut stream, |q| {
                let mut bytes = q.scratch::<u8>(12)?;
                q.fill(&mut bytes, 1)?;
                rig.add(q, &mut bytes.view_mut(4..8)?.cast::<u32>()?, 1)?;
                invalid(
                    bytes.view(1..5)?.cast::<u32>(),
                    "not aligned to the 4 bytes that u32 needs",
                );
                q.copy(
                    &bytes.view(4..)?.cast::<u16>()?,
                    &mut out.as_view_mut().cast::<u16>()?,
                )
            })?;
            assert_eq!(*out.read()?, [2, 1, 1, 1, 1, 1, 1, 1], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn a_cast_checks_the_size_and_the_real_address() {
    test(|rig| {
        let bytes = rig.stream().alloc::<u8>(16)?;
        invalid(
            bytes.view(..6)?.cast::<u32>(),
            "6 bytes are not a whole number of u32",
        );
        invalid(bytes.as_view().cast::<()>(), "elements need a size");
        let tail = bytes.view(4..)?.cast::<u32>()?.view(1..)?;
        assert_eq!(
            (tail.len(), tail.as_raw().cast()),
            (2, bytes.as_raw().wrapping_add(8))
        );
        assert_eq!(tail.cast::<u64>()?.len(), 1);
        let memory = crate::support::other::RawMemory::new()?;
        let start = memory.ptr().cast::<u8>().wrapping_add(2);
        // SAFETY: the owner holds these bytes, and no work uses them.
        let shifted = unsafe { DeviceBuffer::from_raw(&rig.device, start, 8, memory) }?;
        invalid(shifted.as_view().cast::<u32>(), "not aligned");
        assert_eq!(shifted.view(2..6)?.cast::<u32>()?.len(), 1);
        Ok(())
    });
}
