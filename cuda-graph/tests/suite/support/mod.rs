//! Assertions, a way to hold a stream still, and an executor.

pub mod graphs;
pub mod other;

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use cuda_graph::prelude::*;
use cuda_graph::{CaptureMode, Error, ErrorKind, GraphOptions, Result, sys};
use cuda_graph_sim::{Child, Config};

use crate::rig::Rig;

/// How long a test waits for something that should happen at once, so that it fails and does not hang.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// Milliseconds for a kernel that must still be running when the host makes its next few calls.
pub const SLOW: u32 = 10;

pub const WAIT: &str = "cudaStreamWaitEvent";

pub const MIB: usize = 1 << 20;

/// Asserts that `result` is an error of `kind` whose text holds `cause`.
#[track_caller]
pub fn fails<T>(result: Result<T>, kind: ErrorKind, cause: &str) -> Error {
    let Err(error) = result else {
        panic!("it succeeded, but should fail with {kind:?} and {cause:?}");
    };
    assert!(
        error.kind() == kind && error.to_string().contains(cause),
        "expected {kind:?} and {cause:?}, but got {error:?}"
    );
    error
}

#[track_caller]
pub fn invalid<T>(result: Result<T>, cause: &str) {
    fails(result, ErrorKind::InvalidArgument, cause);
}

#[track_caller]
pub fn ok(status: sys::cudaError_t) {
    assert_eq!(status, sys::cudaError_t::cudaSuccess);
}

/// Asserts that other CUDA code on this thread would find no error waiting.
#[track_caller]
pub fn assert_no_pending_error() {
    // SAFETY: takes no arguments.
    ok(unsafe { sys::cudaGetLastError() });
}

/// The CUDA calls that `body` makes, less those that only look up the current device.
#[track_caller]
pub fn calls<T>(body: impl FnOnce() -> Result<T>) -> Vec<&'static str> {
    let (result, mut log) = cuda_graph_sim::log_calls(body);
    result.unwrap();
    log.retain(|&call| call != "cudaGetDevice");
    log
}

pub fn count(log: &[&str], prefix: &str) -> usize {
    log.iter().filter(|call| call.starts_with(prefix)).count()
}

pub fn capture_modes() -> [GraphOptions; 3] {
    [
        CaptureMode::Global,
        CaptureMode::ThreadLocal,
        CaptureMode::Relaxed,
    ]
    .map(|mode| GraphOptions::new().capture_mode(mode))
}

pub fn run_once(graph: &Graph, stream: &Stream) -> Result<()> {
    graph.instantiate()?.launch(stream)
}

/// Asserts that `stream` can capture, replay and run eagerly.
#[track_caller]
pub fn assert_usable(rig: &Rig, stream: &mut impl CaptureStream) -> Result<()> {
    let mut x = stream.as_ref().upload(&[1u32])?;
    let (graph, stream) = (stream.capture(|q| rig.add(q, &mut x, 10))?, stream.as_ref());
    run_once(&graph, stream)?;
    rig.add(&mut stream.queue(), &mut x, 100)?;
    assert_eq!(stream.download(&x)?, [111]);
    assert_no_pending_error();
    Ok(())
}

/// Runs `body` on device 0 of a child process.
#[track_caller]
pub fn in_child(child: Child, body: impl FnOnce(&Rig) -> Result<()>) {
    child.run(|| body(&Rig::new(&Device::new(0).unwrap()).unwrap()).unwrap());
}

/// Runs `body` on device 0 of a simulated machine.
#[track_caller]
pub fn on_machine(config: Config, body: impl FnOnce(&Rig) -> Result<()>) {
    in_child(Child::simulated(config), body);
}

/// Holds a stream still, in a host function, until it is opened or dropped.
pub struct Gate {
    _key: mpsc::Sender<()>,
    gave_up: Flag,
}

impl Gate {
    pub fn hold(stream: &Stream) -> Result<Self> {
        let (key, lock) = mpsc::channel();
        let gave_up = Flag::default();
        let flag = gave_up.clone();
        stream.queue().host((), move |()| {
            if lock.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout) {
                flag.raise();
            }
        })?;
        Ok(Self { _key: key, gave_up })
    }

    #[track_caller]
    pub fn open(self) {
        assert!(
            !self.gave_up.is_raised(),
            "something waited for the held stream"
        );
    }
}

#[derive(Clone, Default)]
pub struct Flag(Arc<AtomicBool>);

impl Flag {
    pub fn raise(&self) {
        self.0.store(true, Ordering::SeqCst);
    }

    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }

    /// Has `stream` raise it, after the work issued so far.
    pub fn raise_on(&self, stream: &Stream) -> Result<()> {
        let flag = self.clone();
        stream.queue().host((), move |()| flag.raise()).map(drop)
    }

    /// A value that raises the flag when it is dropped.
    pub fn on_drop(&self) -> impl Send + use<> {
        struct Raises(Flag);
        impl Drop for Raises {
            fn drop(&mut self) {
                self.0.raise();
            }
        }
        Raises(self.clone())
    }
}

/// A waker, and the channel on which its wake-ups arrive.
pub fn waker() -> (Waker, mpsc::Receiver<()>) {
    struct Bell(mpsc::Sender<()>);
    impl Wake for Bell {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap_or_default();
        }
    }
    let (bell, rings) = mpsc::channel();
    (Arc::new(Bell(bell)).into(), rings)
}

/// Polls only when woken, and fails a future that needs more than one wake-up: that one spins.
#[track_caller]
pub fn block_on<F: Future>(future: F) -> F::Output {
    let (mut future, (waker, rings)) = (pin!(future), waker());
    let mut poll = || future.as_mut().poll(&mut Context::from_waker(&waker));
    if let Poll::Ready(output) = poll() {
        return output;
    }
    rings
        .recv_timeout(PATIENCE)
        .expect("the future was never woken");
    let Poll::Ready(output) = poll() else {
        panic!("the future woke its task before it was ready");
    };
    output
}

pub fn is_pending(future: &mut (impl Future + Unpin), waker: &Waker) -> bool {
    pin!(future)
        .poll(&mut Context::from_waker(waker))
        .is_pending()
}

pub fn on_another_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(body).join().unwrap())
}

/// Launches a kernel that faults.
pub fn trap(rig: &Rig, q: &mut Queue<'_>) -> Result<NodeId> {
    // SAFETY: the kernel takes no arguments and touches no memory.
    unsafe { q.launch(&rig.module.kernel("trap_now")?, LaunchConfig::new(1, 1), ()) }
}
