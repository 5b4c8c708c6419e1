//! A server that takes requests of random sizes, under a limit that its live data often all but fills.

use cuda_graph::prelude::*;
use cuda_graph::{Arena, Contents, GrowingBuffer, ManagerOptions, Result};
use cuda_graph_sim::{hold_back, live, seed};

use super::{WORDS, add_by_scratch, limited};
use crate::heap;
use crate::rig::{Rig, test};
use crate::support::MIB;

const LIMIT: usize = 24;
/// Sizes are multiples of this many elements, which is a quarter of a mebibyte.
const UNIT: usize = WORDS / 4;

struct Server<'a> {
    rig: &'a Rig,
    pool: MemoryPool,
    graphs: GraphManager<usize>,
    streams: [Stream; 2],
    /// The conversations under way, each with the number of its requests, which its first element counts too.
    caches: [(GrowingBuffer<u32>, u32); 3],
    random: fastrand::Rng,
}

fn new_cache(pool: &MemoryPool, stream: &Stream) -> Result<(GrowingBuffer<u32>, u32)> {
    let mut cache = GrowingBuffer::new(pool, LIMIT * WORDS)?;
    cache.grow_to(UNIT)?;
    stream.queue().fill(&mut cache.view_mut(..1)?, 0)?;
    Ok((cache, 0))
}

impl Server<'_> {
    /// The units that live data leaves free.
    fn room(&self) -> usize {
        let awake = self.caches.iter().filter(|(cache, _)| !cache.is_asleep());
        let in_pages = awake.map(|(cache, _)| cache.len().next_multiple_of(2 * WORDS));
        (LIMIT * WORDS - in_pages.sum::<usize>()) / UNIT
    }

    fn serve(&mut self) -> Result<()> {
        let (who, stream) = (
            self.random.usize(..3),
            &self.streams[self.random.usize(..2)],
        );
        let (cache, requests) = &mut self.caches[who];
        cache.wake()?;
        if cache.len() >= 5 * WORDS {
            assert_eq!(stream.download(&cache.view(..1)?)?, [*requests]);
            // The old one goes first, and only graphs then hold it.
            self.caches[who].0 = GrowingBuffer::new(&self.pool, 0)?;
            self.caches[who] = new_cache(&self.pool, stream)?;
        }
        let cache = &mut self.caches[who].0;
        cache.grow_to(cache.len() + self.random.usize(..3) * UNIT)?;

        // Most requests are small, and some take all that is left.
        let room = self.room();
        let (input, scratch) = match self.random.usize(..8) {
            0 => {
                let input = self.random.usize(1..room);
                (input, room - input)
            }
            _ => (self.random.usize(1..=4), self.random.usize(1..room / 2)),
        };
        let mut input = self.pool.alloc(stream, input * UNIT)?;
        stream.queue().fill(&mut input.view_mut(..1)?, 0)?;
        let (rig, (cache, requests)) = (self.rig, &mut self.caches[who]);
        self.graphs.run(&(scratch / 4), stream, |q| {
            let mut count = cache.view_mut(..1)?;
            rig.mix(q, &mut count, &input.view(..1)?, 1, 0)?;
            add_by_scratch(rig, q, &mut count, scratch * UNIT, 1)
        })?;
        *requests += 1;
        match self.random.usize(..40) {
            0 => cache.sleep(Contents::Keep),
            1 => self
                .graphs
                .arena()
                .sleep()
                .and_then(|()| self.graphs.arena().wake()),
            _ => Ok(()),
        }
    }
}

fn serve(rig: &Rig, requests: usize) -> Result<()> {
    let (pool, streams) = (limited(rig, LIMIT)?, [rig.stream(), rig.stream()]);
    let options = ManagerOptions::new().arena(&Arena::new(&pool));
    let cache = || new_cache(&pool, &streams[0]);
    let mut server = Server {
        rig,
        graphs: GraphManager::with_options(&rig.device, options)?,
        caches: [cache()?, cache()?, cache()?],
        pool: pool.clone(),
        streams,
        random: fastrand::Rng::with_seed(seed()),
    };
    let mut most_reserved = 0;
    let mut round = || {
        for _ in 0..requests / 4 {
            hold_back(|| server.serve())?;
            most_reserved = most_reserved.max(pool.stats()?.reserved);
        }
        Ok(())
    };
    round()?;
    let (result, heap) = heap::measure(|| (0..3).try_for_each(|_| round()));
    result?;
    let (stats, objects) = (server.graphs.stats()?, live());
    let figures = format!(
        "{requests} requests under {LIMIT} MiB: at most {} MiB reserved, {} evictions, heap {:+} bytes",
        most_reserved / MIB,
        stats.evictions,
        heap.net_bytes
    );
    crate::stress::report(&figures);
    assert!(
        stats.evictions > 0 && stats.launches == requests as u64,
        "{figures}"
    );
    assert_eq!(pool.stats()?.peak, LIMIT * MIB);
    // The driver's pool grows in steps of 32 MiB, and each range rounds up to a page.
    assert!(
        most_reserved <= (LIMIT + 64 + 10) * MIB && heap.net_bytes < 128 << 10,
        "{figures}"
    );
    assert!(
        objects.is_none_or(|live| live.execs < 50 && live.events < 300),
        "{objects:?}"
    );
    Ok(())
}

#[test]
fn soak_it_never_fails_while_its_live_data_fits_and_stays_flat() {
    test(|rig| serve(rig, 1200));
}
