//! What a random program is. Every value of these types can run, so any part can be shrunk away.

use std::fmt;

use crate::rig::Mode;

/// Elements in each buffer.
pub const LEN: usize = 8;
/// Slots below this hold device memory, and those after it memory that the host can see.
pub const FIRST_PINNED: usize = 4;
/// Slots from this one on hold scratch, which is made when it is first used.
pub const FIRST_SCRATCH: usize = 6;
pub const SLOTS: usize = 9;
pub const SCRIPTS: usize = 3;
/// Exec `i` comes from script `i % SCRIPTS`, so one graph has two.
pub const EXECS: usize = SCRIPTS + 1;
pub const OWNED_STREAMS: usize = 3;
/// After the owned streams come a short borrow of the first, and the thread's default stream.
pub const STREAMS: usize = OWNED_STREAMS + 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Kernel,
    Copy,
    Fill,
    /// Gives a GPU the time to show a missing wait.
    SlowFill,
    Upload,
    Host,
    Foreign,
    KeyedForeign,
    UnorderedForeign,
}

/// A slot, and the first element used.
#[derive(Clone, Copy)]
pub struct Part(pub usize, pub usize);

#[derive(Clone, Copy)]
pub struct Leaf {
    pub kind: Kind,
    pub to: Part,
    pub from: Part,
    pub len: usize,
    pub value: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Form {
    If,
    IfElse,
    Switch,
    While(u32),
}

#[derive(Clone, Debug)]
pub enum Op {
    Leaf(Leaf),
    DropScratch(usize),
    /// The latest graph of a script.
    Child(usize),
    Fork(Vec<Op>),
    Join,
    /// `If` and `While` use only the first body.
    Branch(Form, Part, [Vec<Op>; 2]),
}

/// A change to a script. Positions wrap around.
#[derive(Clone, Debug)]
pub enum Edit {
    Nothing,
    Value(usize, u32),
    Target(usize, Part),
    Source(usize, Part),
    Len(usize, usize),
    Insert(usize, Op),
    Remove(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    /// Otherwise it is recorded.
    pub captured: bool,
    pub shared_arena: bool,
    pub exact: bool,
    /// With a budget of nothing, all scratch that can share memory does.
    pub frugal: bool,
}

/// What a step does wrong, between some operations and others.
#[derive(Clone, Debug)]
pub enum Mistake {
    /// Writes a slot that the host can see, through a guard.
    HostWrite(usize, u32),
    Download(usize),
    /// Issues an operation on a stream, and not on the step's queue.
    Eager(Leaf),
    Launch(usize),
    /// Puts a slot's buffer to sleep, if it is one that can, until after the step.
    Sleep(usize),
    Miswritten(Slip, Leaf),
}

/// A wrong way to write one operation.
#[derive(Clone, Copy, Debug)]
pub enum Slip {
    KernelByAddress,
    FloatForInteger,
    ScratchAddress,
    ForeignByAddress,
    CopyIntoInput,
    LocalVec,
    Stream0,
    CudaMalloc,
}

/// A graph or an exec that a step needs is made if it is missing.
#[derive(Clone, Debug)]
pub enum Step {
    Eager(Vec<Op>),
    Make(usize, Recipe),
    DropGraph(usize),
    DropExec(usize),
    Launch(usize),
    /// An exec, a node, and its new operands.
    Patch(usize, usize, Leaf),
    /// An exec, a child node, and a change to the child's script.
    SetChild(usize, usize, Edit),
    Toggle(usize, usize),
    /// Replaces a slot's buffer, and rebinds an exec to the new one.
    RebindToNew(usize, usize),
    Rebind(usize, usize, usize),
    Swap(usize, usize, usize),
    Update(usize, Edit),
    UpdateOrRebuild(usize, Edit),
    /// A key, and a change to the script that runs under it.
    Run(usize, Edit),
    /// A run whose closure fails at its end.
    FailedRun(usize, Edit),
    /// Swaps two buffers in a key's exec, behind the manager's back.
    Tamper(usize, usize, usize),
    /// Updates a key's exec from a graph.
    Overwrite(usize, usize),
    Check(usize),
    /// Launches an exec under a read guard on a pinned slot.
    LaunchWhileReading(usize, usize),
    HostWrite(usize, u32),
    Reallocate(usize),
    /// Grows a slot's buffer, if it is one that can.
    Grow(usize),
    /// Tries to launch an exec while a slot's buffer, or else the shared arena, is asleep.
    LaunchWhileAsleep(usize, usize),
    /// Moves a slot's pages, if they are managed, to the host or else to the device.
    Prefetch(usize, bool),
    /// Makes a graph of the operations before a mistake and after it, and launches that once.
    Mistaken(Mode, [Vec<Op>; 2], Mistake),
    ReplaceStream,
    /// Launches the exec that all threads share without a lock.
    Tick,
    Synchronize,
    Collect,
}

#[derive(Clone)]
pub struct Program {
    /// The simulator's seed.
    pub schedule: u64,
    /// Whether it has every kind of memory, and scratch that is large enough for an arena's pages.
    pub varied: bool,
    pub scripts: [(Recipe, Vec<Op>); SCRIPTS],
    /// Each with the stream that it uses.
    pub steps: Vec<(usize, Step)>,
}

impl Edit {
    pub fn apply(&self, script: &mut Vec<Op>) {
        let mut leaves = Vec::new();
        collect_leaves(script, &mut leaves);
        let mut change = |at: usize, change: &dyn Fn(&mut Leaf)| {
            if let Some(at) = at.checked_rem(leaves.len()) {
                change(leaves[at]);
            }
        };
        match *self {
            Self::Value(at, value) => change(at, &|leaf| leaf.value = value),
            Self::Target(at, part) => change(at, &|leaf| leaf.to = part),
            Self::Source(at, part) => change(at, &|leaf| leaf.from = part),
            Self::Len(at, len) => change(at, &|leaf| leaf.len = len),
            Self::Insert(at, ref op) => script.insert(at % (script.len() + 1), op.clone()),
            Self::Remove(at) if !script.is_empty() => drop(script.remove(at % script.len())),
            Self::Remove(_) | Self::Nothing => {}
        }
    }
}

fn collect_leaves<'a>(ops: &'a mut [Op], leaves: &mut Vec<&'a mut Leaf>) {
    for op in ops {
        match op {
            Op::Leaf(leaf) => leaves.push(leaf),
            Op::Fork(ops) => collect_leaves(ops, leaves),
            Op::Branch(.., bodies) => bodies
                .iter_mut()
                .for_each(|ops| collect_leaves(ops, leaves)),
            _ => {}
        }
    }
}

impl Leaf {
    /// The nearest leaf whose operands are in bounds, in two buffers or apart in one, and in `slots`.
    pub fn within(mut self, slots: std::ops::Range<usize>) -> Self {
        let wrap = |slot: usize| slots.start + slot % slots.len();
        for Part(slot, start) in [&mut self.to, &mut self.from] {
            if !slots.contains(slot) {
                *slot = wrap(*slot);
            }
            *start = (*start).min(LEN - self.len);
        }
        if self.to.0 == self.from.0 && self.to.1.abs_diff(self.from.1) < self.len.max(1) {
            self.from.0 = wrap(self.to.0 - slots.start + 1);
        }
        self
    }
}

impl Kind {
    pub fn has_source(self) -> bool {
        !matches!(self, Self::Fill | Self::SlowFill | Self::Upload)
    }
}

impl fmt::Debug for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.0 {
            ..FIRST_PINNED => "device",
            FIRST_PINNED..FIRST_SCRATCH => "pinned",
            _ => "scratch",
        };
        write!(f, "{kind}{}[{}..]", self.0, self.1)
    }
}

impl fmt::Debug for Leaf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} of {:?}", self.kind, self.len, self.to)?;
        if self.kind.has_source() {
            write!(f, " from {:?}", self.from)?;
        }
        write!(f, " with {}", self.value)
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "schedule {}, varied {}", self.schedule, self.varied)?;
        for (index, (recipe, ops)) in self.scripts.iter().enumerate() {
            writeln!(f, "script {index}, {recipe:?}: {ops:?}")?;
        }
        let mut steps = self.steps.iter().enumerate();
        steps.try_for_each(|(index, (stream, step))| {
            writeln!(f, "{index}: stream {stream}: {step:?}")
        })
    }
}
