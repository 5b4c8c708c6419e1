//! Pools that another process maps.

use std::process::Command;

use cuda_graph::prelude::*;
use cuda_graph::{ImportedPool, PoolOptions, Result};
use cuda_graph_sim::Config;

use crate::rig::{Mode, Rig, release_all, test};
use crate::support::*;

const LEN: usize = 100_000;
/// Set in the importing process, to the tickets in JSON.
const TICKETS: &str = "CUDA_GRAPH_TEST_TICKETS";

fn shareable(rig: &Rig) -> Result<MemoryPool> {
    MemoryPool::with_options(&rig.device, PoolOptions::new().shareable(true))
}

/// Adds the first buffer to the second in each mode, mapping both anew each time.
fn add_in_every_mode(rig: &Rig, pool: &ImportedPool, tickets: &[Vec<u8>; 2]) -> Result<()> {
    let mut stream = rig.stream();
    for mode in Mode::ALL {
        // SAFETY: the exporter keeps both and leaves them alone, and all our work is on one stream.
        let (from, mut to) = unsafe {
            (
                pool.buffer::<u32>(&tickets[0])?,
                pool.buffer::<u32>(&tickets[1])?,
            )
        };
        assert_eq!(to.len(), LEN);
        mode.run(&mut stream, |q| {
            let mut copy = q.scratch(LEN)?;
            rig.slow_fill(q, &mut copy, 0, SLOW)?;
            q.copy(&from, &mut copy)?;
            rig.mix(q, &mut to, &copy, 1, 0)
        })?;
    }
    release_all(&rig.device)
}

/// Exports a buffer of fives that is still being written, and one of ones, and has `import` add them.
fn share(rig: &Rig, import: impl FnOnce(&MemoryPool, [Vec<u8>; 2]) -> Result<()>) -> Result<()> {
    let (stream, pool) = (rig.stream(), shareable(rig)?);
    let (mut from, to) = (
        pool.alloc(&stream, LEN)?,
        pool.upload(&stream, &[1u32; LEN])?,
    );
    rig.slow_fill(&mut stream.queue(), &mut from, 5, SLOW)?;
    let tickets = [pool.export_buffer(&from)?, pool.export_buffer(&to)?];
    // The export keeps the fives from the pool's next buffer.
    drop(from);
    let _next = pool.zeroed::<u32>(&stream, LEN)?;
    import(&pool, tickets)?;
    assert!(stream.download(&to)? == [21; LEN]);
    Ok(())
}

#[test]
fn an_exported_buffer_keeps_its_memory_until_each_export_has_ended() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), shareable(rig)?);
        let buffer = pool.upload(&stream, &[1u32; LEN])?;
        let tickets = [pool.export_buffer(&buffer)?, pool.export_buffer(&buffer)?];
        let address = buffer.as_raw();
        drop(buffer);
        for ticket in &tickets {
            assert_ne!(pool.alloc::<u32>(&stream, LEN)?.as_raw(), address);
            assert_eq!(pool.stats()?.in_use, 4 * LEN);
            pool.end_export(ticket)?;
        }
        assert_eq!(pool.stats()?.in_use, 0);
        let again = pool.end_export(&tickets[0]);
        fails(again, cuda_graph::ErrorKind::NotFound, "already ended");
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU: the simulator has one process"]
fn another_process_reads_and_writes_the_pools_buffers() {
    test(|rig| {
        if let Ok(tickets) = std::env::var(TICKETS) {
            // SAFETY: the parent gave us its pool as our input.
            let import = || unsafe { ImportedPool::new(&rig.device, std::io::stdin()) };
            // The first must outlast the second, though CUDA gives both one handle.
            let (pool, _) = (import()?, import()?);
            rig.device.collect()?;
            return add_in_every_mode(rig, &pool, &serde_json::from_str(&tickets).unwrap());
        }
        share(rig, |pool, tickets| {
            let child = Command::new(std::env::current_exe().unwrap())
                .args([
                    std::thread::current().name().unwrap(),
                    "--exact",
                    "--include-ignored",
                ])
                .env(TICKETS, serde_json::to_string(&tickets).unwrap())
                .stdin(pool.export()?)
                .output()
                .unwrap();
            assert!(child.status.success(), "{child:?}");
            Ok(())
        })
    });
}

#[test]
fn imports_are_ordered_and_released_after_their_work() {
    on_machine(Config::default(), |rig| {
        share(rig, |pool, tickets| {
            // SAFETY: on the simulator, this process stands for the other.
            let imported = unsafe { ImportedPool::new(&rig.device, pool.export()?) }?;
            // SAFETY: each is refused.
            unsafe {
                invalid(
                    imported.buffer::<u32>(&tickets[0][1..]),
                    "not one that export_buffer made",
                );
                invalid(imported.buffer::<u32>(&tickets[0][..40]), "cut short");
                invalid(
                    imported.buffer::<[u8; 3]>(&tickets[0]),
                    "not a whole number of [u8; 3]",
                );
                let mut longer = tickets[0].clone();
                longer[12] = 1;
                invalid(imported.buffer::<u32>(&longer), "its allocation has only");
            }
            add_in_every_mode(rig, &imported, &tickets)
        })
    });
}

#[test]
fn only_a_shareable_pool_exports_and_only_its_own_buffers() {
    test(|rig| {
        let (stream, pool, plain) = (rig.stream(), shareable(rig)?, rig.device.pool()?);
        invalid(plain.export(), "PoolOptions::shareable");
        invalid(
            plain.export_buffer(&stream.alloc::<u8>(1)?),
            "PoolOptions::shareable",
        );
        invalid(
            pool.export_buffer(&stream.alloc::<u8>(1)?),
            "not allocated from this pool",
        );
        invalid(pool.export_buffer(&pool.alloc::<u8>(&stream, 0)?), "empty");
        let descriptor = pool.export()?;
        // SAFETY: the descriptor is open, and the call only reads its flags.
        let flags =
            unsafe { libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(&descriptor), libc::F_GETFD) };
        assert_eq!(flags, libc::FD_CLOEXEC);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU: it asks what the driver does"]
fn a_trim_gives_back_a_shareable_pools_memory() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), shareable(rig)?);
        drop(pool.zeroed::<u8>(&stream, 256 << 20)?);
        stream.synchronize()?;
        assert!(pool.stats()?.reserved >= 256 << 20);
        pool.trim()?;
        assert_eq!(pool.stats()?.reserved, 0);
        Ok(())
    });
}

#[test]
fn a_device_without_pools_cannot_share() {
    on_machine(Config::default().without_memory_pools(), |rig| {
        fails(
            shareable(rig),
            cuda_graph::ErrorKind::Unsupported,
            "cannot share a pool",
        );
        Ok(())
    });
}
