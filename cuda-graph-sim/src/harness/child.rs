//! Runs part of a test in a fresh process.

use std::cell::Cell;
use std::env;
use std::io::{Read, Write};
use std::process::{Command, Output, Stdio};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::backend::{announce, init};
use super::exclusive::exclusive;
use crate::Config;

/// Which of its test's children a process is.
const INDEX_VARIABLE: &str = "CUDA_GRAPH_SIM_CHILD";
const CONFIG_VARIABLE: &str = "CUDA_GRAPH_SIM_CHILD_CONFIG";
const STARTED: &str = "[cuda-graph-sim: the child's body starts]";
const FINISHED: &str = "[cuda-graph-sim: the child's body has finished]";

thread_local! {
    static CHILDREN: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn is_child() -> bool {
    env::var_os(INDEX_VARIABLE).is_some()
}

pub(super) fn requested_config() -> Option<Config> {
    Config::decode(&env::var(CONFIG_VARIABLE).ok()?)
}

/// Runs part of a test in a new process. Use it for a test that loses the device to a fault, that
/// exits or forks, or that needs a particular simulated machine.
///
/// The child process is the test binary, started again for the calling test alone. That test must
/// reach the same call on its own thread. There the closure runs under [`exclusive`], and the
/// test's other children are skipped. So the code around the call runs in both processes: make no
/// CUDA calls in it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Child {
    config: Option<Config>,
    timeout: Duration,
    traps: bool,
    variables: Vec<(String, String)>,
}

impl Default for Child {
    fn default() -> Self {
        Self::new()
    }
}

impl Child {
    /// Describes a child that chooses between a GPU and the simulator as its parent does, and has a
    /// minute to finish.
    pub fn new() -> Self {
        Self {
            config: None,
            timeout: Duration::from_secs(60),
            traps: false,
            variables: Vec::new(),
        }
    }

    /// Describes a child that runs on this simulated machine, even where there is a GPU.
    pub fn simulated(config: Config) -> Self {
        Self {
            config: Some(config),
            ..Self::new()
        }
    }

    /// Describes a child in which a kernel traps. Such children run one at a time, since driver 580
    /// may never report a trap while other processes on the same GPU are trapping too.
    #[doc(hidden)]
    pub fn trapping() -> Self {
        Self {
            traps: true,
            ..Self::new()
        }
    }

    /// Sets the time after which the child is killed and the test fails.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets an environment variable in the child.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Runs `body` in the child.
    ///
    /// # Panics
    /// Unless the child runs `body` to its end and then exits with success.
    #[track_caller]
    pub fn run(self, body: impl FnOnce()) {
        self.inspect(body, |output| {
            let passed = output.status.success()
                && String::from_utf8_lossy(&output.stdout).contains(FINISHED);
            assert!(passed, "the child process failed: {}", describe(output));
        });
    }

    /// Runs `body` in the child, and gives the child's output to `judge` in the parent. Use it for
    /// a `body` that exits, aborts or must print nothing.
    ///
    /// # Panics
    /// If the child does not start `body`, or runs out of time. Any other failure is for `judge` to
    /// find.
    #[track_caller]
    pub fn inspect(self, body: impl FnOnce(), judge: impl FnOnce(&Output)) {
        let index = CHILDREN.replace(CHILDREN.get() + 1).to_string();
        match env::var(INDEX_VARIABLE) {
            Ok(chosen) if chosen == index => {
                mark(STARTED);
                exclusive(body);
                mark(FINISHED);
            }
            Ok(_) => {}
            Err(_) => {
                static TURN: Mutex<()> = Mutex::new(());
                let _turn = self.traps.then(|| TURN.lock());
                let output = self.spawn(&index);
                let started = String::from_utf8_lossy(&output.stdout).contains(STARTED);
                assert!(
                    started,
                    "the child process did not run the body: {}",
                    describe(&output)
                );
                judge(&output);
            }
        }
    }

    #[track_caller]
    fn spawn(&self, index: &str) -> Output {
        let current = thread::current();
        let test = current
            .name()
            .filter(|&name| name != "main")
            .expect("use `Child` on a test's own thread");
        let mut command = Command::new(env::current_exe().expect("cannot find the test binary"));
        command.args([
            test,
            "--exact",
            "--include-ignored",
            "--nocapture",
            "--test-threads=1",
        ]);
        command
            .envs(self.variables.iter().cloned())
            .env(INDEX_VARIABLE, index)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        if let Some(config) = self.config {
            command.env(CONFIG_VARIABLE, config.encode());
            if !super::backend::is_simulated() && index == "0" {
                announce(&format!("{test} runs on the SIMULATOR, in a child process"));
            }
        }
        init();
        let mut child = command.spawn().expect("cannot start the test binary");
        let (stdout, stderr) = (drain(child.stdout.take()), drain(child.stderr.take()));
        let deadline = Instant::now() + self.timeout;
        while child.try_wait().is_ok_and(|status| status.is_none()) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
        let in_time = child.try_wait().is_ok_and(|status| status.is_some());
        let status = child
            .kill()
            .and_then(|()| child.wait())
            .expect("cannot wait for the child process");
        let output = Output {
            status,
            stdout: collect(&stdout),
            stderr: collect(&stderr),
        };
        assert!(
            in_time,
            "the child process did not finish in {:?}: {}",
            self.timeout,
            describe(&output)
        );
        output
    }
}

fn mark(text: &str) {
    writeln!(std::io::stdout(), "{text}").expect("cannot reach the parent process");
}

/// Reads a pipe in the background, so that the child never blocks on it.
fn drain(pipe: Option<impl Read + Send + 'static>) -> mpsc::Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel();
    let mut pipe = pipe.expect("the output is piped");
    thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(len @ 1..) = pipe.read(&mut buffer)
            && sender.send(buffer[..len].to_vec()).is_ok()
        {}
    });
    receiver
}

/// Does not wait long for the end of the pipe, which a fork of the child may hold open.
fn collect(chunks: &mpsc::Receiver<Vec<u8>>) -> Vec<u8> {
    std::iter::from_fn(|| chunks.recv_timeout(Duration::from_secs(5)).ok())
        .flatten()
        .collect()
}

fn describe(output: &Output) -> String {
    let (stdout, stderr) = (
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    format!(
        "{}\n--- its stdout\n{stdout}\n--- its stderr\n{stderr}",
        output.status
    )
}
