//! What each test starts with, and short spellings of the calls that tests share.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_void};
use std::ptr::{self, null_mut};
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use cuda_graph_sim::kernels::{BASIC, CONDITIONAL};
pub use cuda_graph_sys::{cudaError_t as Code, *};

/// Makes a call and gives its code.
macro_rules! code {
    ($($function:ident)::+($($argument:expr),* $(,)?)) => {{
        // SAFETY: tests pass live handles, and pointers that outlive the work they are given to.
        // Those that do not run on the simulator, which checks before it dereferences.
        unsafe { $($function)::+($($argument),*) }
    }};
}

/// Makes a call that must succeed.
macro_rules! ok {
    ($($call:tt)*) => { assert_eq!(code!($($call)*), OK, stringify!($($call)*)) };
}

/// Makes a call that must succeed, and gives what it writes through its first parameter.
macro_rules! make {
    ($($function:ident)::+(_ $(, $argument:expr)* $(,)?)) => {{
        let mut made = Default::default();
        ok!($($function)::+(&mut made $(, $argument)*));
        made
    }};
}

pub const OK: Code = Code::cudaSuccess;
pub const INVALID: Code = Code::cudaErrorInvalidValue;
pub const GLOBAL: cudaStreamCaptureMode = cudaStreamCaptureMode::cudaStreamCaptureModeGlobal;
pub const LOCAL: cudaStreamCaptureMode = cudaStreamCaptureMode::cudaStreamCaptureModeThreadLocal;
pub const RELAXED: cudaStreamCaptureMode = cudaStreamCaptureMode::cudaStreamCaptureModeRelaxed;
pub const ANY_WAY: cudaMemcpyKind = cudaMemcpyKind::cudaMemcpyDefault;
/// How long to wait for something that must happen.
pub const PATIENCE: Duration = Duration::from_secs(10);
pub const WORDS: usize = 64;

pub type Stream = cudaStream_t;
pub type Words = *mut u32;

/// Two streams that do not block, an event, and `WORDS` zeroes each of device and pinned memory.
pub struct Rig {
    pub s: Stream,
    pub t: Stream,
    pub event: cudaEvent_t,
    pub x: Words,
    pub pinned: Words,
    releases: RefCell<Vec<Box<dyn FnOnce()>>>,
}

/// Runs a test, releases what it made, and checks that nothing else is left.
pub fn with_rig(body: impl FnOnce(&Rig)) {
    cuda_graph_sim::exclusive(|| {
        modules();
        cuda_graph_sim::leak_checked(|| {
            let rig = Rig::new();
            body(&rig);
            ok!(cudaDeviceSynchronize());
            rig.releases
                .take()
                .into_iter()
                .rev()
                .for_each(|release| release());
        });
    });
}

impl Rig {
    pub fn new() -> Self {
        code!(cudaGetLastError());
        let (s, t, event, x, pinned) = Default::default();
        let mut rig = Self {
            s,
            t,
            event,
            x,
            pinned,
            releases: RefCell::default(),
        };
        (rig.s, rig.t) = (
            rig.stream(cudaStreamNonBlocking, 0),
            rig.stream(cudaStreamNonBlocking, 0),
        );
        rig.event = rig.new_event(cudaEventDisableTiming);
        rig.x = rig.malloc(WORDS);
        let pinned: *mut c_void = make!(cudaHostAlloc(_, 4 * WORDS, 0));
        rig.defer(move || ok!(cudaFreeHost(pinned)));
        rig.pinned = pinned.cast();
        ok!(cudaMemsetAsync(rig.x.cast(), 0, 4 * WORDS, rig.s));
        copy(rig.pinned, rig.x, WORDS, rig.s);
        ok!(cudaStreamSynchronize(rig.s));
        rig
    }

    pub fn defer(&self, release: impl FnOnce() + 'static) {
        self.releases.borrow_mut().push(Box::new(release));
    }

    pub fn stream(&self, flags: u32, priority: i32) -> Stream {
        let stream = make!(cudaStreamCreateWithPriority(_, flags, priority));
        self.defer(move || ok!(cudaStreamDestroy(stream)));
        stream
    }

    pub fn new_event(&self, flags: u32) -> cudaEvent_t {
        let event = make!(cudaEventCreateWithFlags(_, flags));
        self.defer(move || ok!(cudaEventDestroy(event)));
        event
    }

    pub fn malloc(&self, words: usize) -> Words {
        let memory: *mut c_void = make!(cudaMalloc(_, 4 * words));
        self.defer(move || ok!(cudaFree(memory)));
        memory.cast()
    }

    /// The address of a word of `x`.
    pub fn at(&self, word: usize) -> Words {
        self.x.wrapping_add(word)
    }

    /// The first words of `x`, once the device is idle.
    pub fn read<const N: usize>(&self) -> [u32; N] {
        ok!(cudaDeviceSynchronize());
        download(self.x, self.s)
    }

    /// The first pinned word, without waiting for anything.
    pub fn peek(&self) -> u32 {
        // SAFETY: the memory is live, and tests look only while nothing is writing it.
        unsafe { self.pinned.read_volatile() }
    }

    /// Adds to the first word of `x`, on `s`.
    pub fn add(&self, amount: u32) {
        add(self.x, amount, self.s);
    }

    pub fn order(&self, first: Stream, then: Stream) {
        ok!(cudaEventRecord(self.event, first));
        ok!(cudaStreamWaitEvent(then, self.event, 0));
    }

    pub fn keep(&self, graph: cudaGraph_t) -> cudaGraph_t {
        self.defer(move || ok!(cudaGraphDestroy(graph)));
        graph
    }

    pub fn graph(&self) -> cudaGraph_t {
        self.keep(make!(cudaGraphCreate(_, 0)))
    }

    pub fn capture(&self, work: impl FnOnce()) -> cudaGraph_t {
        self.keep(capture(self.s, work))
    }

    /// Ends the capture on `s`.
    pub fn end(&self) -> Code {
        let mut graph = null_mut();
        let code = code!(cudaStreamEndCapture(self.s, &mut graph));
        if code == OK {
            self.keep(graph);
        }
        code
    }

    pub fn exec(&self, graph: cudaGraph_t) -> cudaGraphExec_t {
        self.exec_with(graph, 0)
    }

    pub fn exec_with(&self, graph: cudaGraph_t, flags: u32) -> cudaGraphExec_t {
        let exec = make!(cudaGraphInstantiateWithFlags(_, graph, flags.into()));
        self.defer(move || ok!(cudaGraphExecDestroy(exec)));
        exec
    }

    /// Launches on `s`, and reads.
    pub fn run<const N: usize>(&self, exec: cudaGraphExec_t) -> [u32; N] {
        ok!(cudaGraphLaunch(exec, self.s));
        self.read()
    }
}

pub fn capture(stream: Stream, work: impl FnOnce()) -> cudaGraph_t {
    ok!(cudaStreamBeginCapture(stream, LOCAL));
    work();
    let mut graph = null_mut();
    ok!(cudaStreamEndCapture(stream, &mut graph));
    graph
}

/// A function of the driver API, whose pointer type is `F`.
pub fn driver<F: Copy>(name: &CStr) -> F {
    let mut function = null_mut();
    ok!(cudaGetDriverEntryPointByVersion(
        name.as_ptr(),
        &mut function,
        12080,
        0,
        null_mut()
    ));
    // SAFETY: each test names the function's own type.
    unsafe { std::mem::transmute_copy::<*mut c_void, F>(&function) }
}

/// The driver's id for the memory at an address, or 0, and the start and the size of its range.
pub fn identify<T>(address: *mut T) -> [usize; 3] {
    use driver::CUpointer_attribute as Attribute;
    let get =
        driver::<driver::PFN_cuPointerGetAttributes_v7000>(c"cuPointerGetAttributes").unwrap();
    let mut attributes = [
        Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    let mut values = [0_usize; 3];
    let mut outputs = values.each_mut().map(|value| ptr::from_mut(value).cast());
    assert_eq!(
        code!(get(
            3,
            attributes.as_mut_ptr(),
            outputs.as_mut_ptr(),
            address as _
        ))
        .0,
        0
    );
    values
}

pub fn is_capturing(stream: Stream) -> bool {
    let mut status = cudaStreamCaptureStatus::default();
    ok!(cudaStreamIsCapturing(stream, &mut status));
    status != cudaStreamCaptureStatus::cudaStreamCaptureStatusNone
}

pub fn copy(to: Words, from: *const u32, words: usize, stream: Stream) {
    ok!(cudaMemcpyAsync(
        to.cast(),
        from.cast(),
        4 * words,
        ANY_WAY,
        stream
    ));
}

pub fn upload(to: Words, words: &[u32], stream: Stream) {
    copy(to, words.as_ptr(), words.len(), stream);
    ok!(cudaStreamSynchronize(stream));
}

pub fn download<const N: usize>(from: Words, stream: Stream) -> [u32; N] {
    let mut words = [0; N];
    copy(words.as_mut_ptr(), from, N, stream);
    ok!(cudaStreamSynchronize(stream));
    words
}

pub fn load(ptx: &str) -> cudaLibrary_t {
    let ptx = CString::new(ptx).unwrap();
    make!(cudaLibraryLoadData(
        _,
        ptx.as_ptr().cast(),
        null_mut(),
        null_mut(),
        0,
        null_mut(),
        null_mut(),
        0
    ))
}

pub fn kernel_in(library: cudaLibrary_t, name: &CStr) -> *mut c_void {
    let kernel: cudaKernel_t = make!(cudaLibraryGetKernel(_, library, name.as_ptr()));
    kernel.cast()
}

/// Loaded once, since compiling takes a while, and in full, since a lazy load may wait for the device.
fn modules() -> [cudaLibrary_t; 2] {
    static MODULES: OnceLock<Anywhere<[cudaLibrary_t; 2]>> = OnceLock::new();
    let loaded = MODULES.get_or_init(|| {
        let modules = [load(BASIC), load(CONDITIONAL)];
        for name in [c"add_scalar", c"mul_scalar", c"slow_fill"] {
            let _: cudaFuncAttributes =
                make!(cudaFuncGetAttributes(_, kernel_in(modules[0], name)));
        }
        Anywhere(modules)
    });
    loaded.get()
}

pub fn kernel(name: &CStr) -> *mut c_void {
    kernel_in(modules()[usize::from(name == c"set_conditional")], name)
}

pub fn dim(x: u32) -> dim3 {
    dim3 { x, y: 1, z: 1 }
}

/// Each argument is the start of a 64-bit slot, which serves for pointers and for 32-bit values.
pub fn pointers(arguments: &[u64]) -> Vec<*mut c_void> {
    arguments
        .iter()
        .map(|argument| ptr::from_ref(argument).cast_mut().cast())
        .collect()
}

pub fn try_launch(
    kernel: *mut c_void,
    grid: u32,
    block: u32,
    arguments: &[u64],
    stream: Stream,
) -> Code {
    code!(cudaLaunchKernel(
        kernel,
        dim(grid),
        dim(block),
        pointers(arguments).as_mut_ptr(),
        0,
        stream
    ))
}

pub fn launch(name: &CStr, arguments: &[u64], stream: Stream) {
    assert_eq!(
        try_launch(kernel(name), 1, 32, arguments, stream),
        OK,
        "{name:?}"
    );
}

/// Launches eight blocks with one attribute.
pub fn launch_with(
    kernel: *mut c_void,
    mut attribute: cudaLaunchAttribute,
    arguments: &[u64],
    stream: Stream,
) -> Code {
    let attrs = &raw mut attribute;
    let config = cudaLaunchConfig_t {
        gridDim: dim(8),
        blockDim: dim(1),
        stream,
        attrs,
        numAttrs: 1,
        ..Default::default()
    };
    code!(cudaLaunchKernelExC(
        &config,
        kernel,
        pointers(arguments).as_mut_ptr()
    ))
}

pub fn add(word: Words, amount: u32, stream: Stream) {
    launch(c"add_scalar", &[word as u64, amount.into(), 1], stream);
}

pub fn multiply(word: Words, factor: u32, stream: Stream) {
    launch(c"mul_scalar", &[word as u64, factor.into(), 1], stream);
}

/// Writes a word late enough that whatever fails to wait for it gets there first.
pub fn write_slowly(word: Words, value: u32, stream: Stream) {
    launch(c"slow_fill", &[word as u64, value.into(), 1, 20], stream);
}

/// A closure as a C function and its argument, for one call.
pub fn once(action: impl FnOnce() + Send + 'static) -> (cudaHostFn_t, *mut c_void) {
    unsafe extern "C" fn call(action: *mut c_void) {
        // SAFETY: this is the box made below, and CUDA calls the function once.
        (unsafe { Box::from_raw(action.cast::<Box<dyn FnOnce()>>()) })();
    }
    (
        Some(call),
        Box::into_raw(Box::new(Box::new(action) as Box<dyn FnOnce()>)).cast(),
    )
}

pub fn on_host(stream: Stream, action: impl FnOnce() + Send + 'static) {
    let (function, data) = once(action);
    ok!(cudaLaunchHostFunc(stream, function, data));
}

/// The code that a callback on `stream` is given.
pub fn callback(stream: Stream) -> Receiver<Code> {
    unsafe extern "C" fn report(_: Stream, code: Code, sender: *mut c_void) {
        // SAFETY: this is the box made below, and CUDA calls the function once.
        unsafe { Box::from_raw(sender.cast::<Sender<Code>>()) }
            .send(code)
            .ok();
    }
    let (sender, receiver) = mpsc::channel::<Code>();
    ok!(cudaStreamAddCallback(
        stream,
        Some(report),
        Box::into_raw(Box::new(sender)).cast(),
        0
    ));
    receiver
}

/// Holds a stream with a host function, to show without a clock that a call does not wait for it.
pub struct Gate(Sender<()>);

impl Gate {
    pub fn close(stream: Stream) -> Self {
        let (sender, receiver) = mpsc::channel();
        on_host(stream, move || {
            receiver.recv_timeout(PATIENCE).unwrap_or(())
        });
        Self(sender)
    }

    #[track_caller]
    pub fn open(self) {
        assert!(self.0.send(()).is_ok(), "a call waited for the held stream");
    }
}

/// Lets handles cross threads.
#[derive(Clone, Copy)]
pub struct Anywhere<T>(pub T);

// SAFETY: it holds only CUDA's handles and addresses, or closures over them that are run while
// their own thread waits.
unsafe impl<T> Send for Anywhere<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Anywhere<T> {}

impl<T: Copy> Anywhere<T> {
    pub fn get(&self) -> T {
        self.0
    }
}

pub fn on_another_thread<R: Send>(action: &dyn Fn() -> R) -> R {
    let action = Anywhere(action);
    std::thread::scope(|scope| scope.spawn(move || action.get()()).join().unwrap())
}
