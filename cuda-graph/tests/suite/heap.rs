//! Counting the library's heap allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static ALLOCATED: Cell<Heap> = const { Cell::new(Heap { allocations: 0, net_bytes: 0 }) };
}

/// What one thread did to the heap, leaving out the simulator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heap {
    pub allocations: usize,
    /// Allocated less freed.
    pub net_bytes: isize,
}

/// Runs `body`, and says what it did to the heap on this thread.
pub fn measure<T>(body: impl FnOnce() -> T) -> (T, Heap) {
    let (before, value, after) = (ALLOCATED.get(), body(), ALLOCATED.get());
    (
        value,
        Heap {
            allocations: after.allocations - before.allocations,
            net_bytes: after.net_bytes - before.net_bytes,
        },
    )
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(allocations: usize, bytes: isize) {
    if !cuda_graph_sim::in_simulated_call() {
        let heap = ALLOCATED.get();
        ALLOCATED.set(Heap {
            allocations: heap.allocations + allocations,
            net_bytes: heap.net_bytes + bytes,
        });
    }
}

// SAFETY: it passes every request on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(1, layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(0, -(layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn it_sees_an_allocation_and_its_release() {
    let (kept, heap) = measure(|| std::hint::black_box(vec![0u8; 100]));
    assert_eq!(
        heap,
        Heap {
            allocations: 1,
            net_bytes: 100
        }
    );
    assert_eq!(
        measure(|| drop(kept)).1,
        Heap {
            allocations: 0,
            net_bytes: -100
        }
    );
}
