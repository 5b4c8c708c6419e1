//! How programs are drawn.

use proptest::array::uniform;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::program::*;
use crate::support::other::GRAPHS;

/// Often small, so that conditions go both ways.
fn value() -> impl Strategy<Value = u32> {
    prop_oneof![0..3u32, 0..1000u32]
}

fn part() -> impl Strategy<Value = Part> {
    let slot = prop_oneof![5 => 0..SLOTS, 1 => FIRST_SCRATCH..SLOTS];
    (slot, 0..LEN).prop_map(|(slot, start)| Part(slot, start))
}

fn leaf() -> impl Strategy<Value = Leaf> {
    let kind = prop_oneof![
        10 => Just(Kind::Kernel),
        12 => select(&[Kind::Copy, Kind::Fill, Kind::Upload, Kind::Host][..]),
        5 => select(&[Kind::Foreign, Kind::KeyedForeign, Kind::UnorderedForeign][..]),
        1 => Just(Kind::SlowFill),
    ];
    let len = select(&[LEN, LEN, LEN, 4, 4, 4, 1, 2, 3, 5, 6, 0][..]);
    (kind, part(), part(), len, value()).prop_map(|(kind, to, from, len, value)| Leaf {
        kind,
        to,
        from,
        len,
        value,
    })
}

fn op(depth: u32) -> BoxedStrategy<Op> {
    let flat = prop_oneof![
        14 => leaf().prop_map(Op::Leaf),
        3 => (FIRST_SCRATCH..SLOTS).prop_map(Op::DropScratch),
        2 => (0..SCRIPTS).prop_map(Op::Child),
        1 => Just(Op::Join),
    ];
    if depth == 0 {
        return flat.boxed();
    }
    let body = vec(op(depth - 1), 0..5);
    let form = prop_oneof![
        select(&[Form::If, Form::IfElse, Form::Switch][..]),
        (0..4u32).prop_map(Form::While),
    ];
    if std::env::var_os("CUDA_GRAPH_NO_CONDITIONALS").is_some() {
        return prop_oneof![9 => flat, 1 => body.prop_map(Op::Fork)].boxed();
    }
    prop_oneof![
        18 => flat,
        2 => body.clone().prop_map(Op::Fork),
        1 => (form, part(), uniform(body)).prop_map(|(form, test, bodies)| Op::Branch(form, test, bodies)),
    ]
    .boxed()
}

fn edit() -> BoxedStrategy<Edit> {
    let at = || 0..32usize;
    prop_oneof![
        3 => Just(Edit::Nothing),
        4 => (at(), value()).prop_map(|(at, value)| Edit::Value(at, value)),
        2 => (at(), part()).prop_map(|(at, part)| Edit::Target(at, part)),
        2 => (at(), part()).prop_map(|(at, part)| Edit::Source(at, part)),
        1 => (at(), 0..=LEN).prop_map(|(at, len)| Edit::Len(at, len)),
        1 => (at(), op(1)).prop_map(|(at, op)| Edit::Insert(at, op)),
        1 => (at(), FIRST_SCRATCH..SLOTS).prop_map(|(at, slot)| Edit::Insert(at, Op::DropScratch(slot))),
        1 => at().prop_map(Edit::Remove),
    ]
    .boxed()
}

fn recipe() -> impl Strategy<Value = Recipe> {
    any::<[bool; 4]>().prop_map(|[captured, shared_arena, exact, frugal]| Recipe {
        captured,
        shared_arena,
        exact,
        frugal,
    })
}

fn make() -> impl Strategy<Value = Step> {
    (0..SCRIPTS, recipe()).prop_map(|(script, recipe)| Step::Make(script, recipe))
}

fn slot() -> std::ops::Range<usize> {
    0..FIRST_SCRATCH
}

/// Eager work, the host, and the lives of buffers and streams.
pub fn stream_step() -> BoxedStrategy<Step> {
    prop_oneof![
        10 => vec(op(1), 0..4).prop_map(Step::Eager),
        2 => slot().prop_map(Step::Check),
        2 => (FIRST_PINNED..FIRST_SCRATCH, value()).prop_map(|(slot, value)| Step::HostWrite(slot, value)),
        3 => slot().prop_map(Step::Reallocate),
        3 => select(vec![Step::ReplaceStream, Step::Tick, Step::Synchronize, Step::Collect]),
    ]
    .boxed()
}

/// Making, launching and dropping graphs.
pub fn launch_step() -> BoxedStrategy<Step> {
    prop_oneof![
        12 => (0..EXECS).prop_map(Step::Launch),
        2 => make(),
        1 => (0..SCRIPTS).prop_map(Step::DropGraph),
        1 => (0..EXECS).prop_map(Step::DropExec),
        1 => (0..EXECS, FIRST_PINNED..FIRST_SCRATCH).prop_map(|(exec, slot)| Step::LaunchWhileReading(exec, slot)),
    ]
    .boxed()
}

/// What only some kinds of memory can do.
pub fn memory_step() -> BoxedStrategy<Step> {
    prop_oneof![
        1 => slot().prop_map(Step::Grow),
        3 => (0..EXECS, slot()).prop_map(|(exec, slot)| Step::LaunchWhileAsleep(exec, slot)),
        1 => (FIRST_PINNED..FIRST_SCRATCH, any::<bool>()).prop_map(|(slot, to_host)| Step::Prefetch(slot, to_host)),
    ]
    .boxed()
}

/// Changing execs.
pub fn patch_step() -> BoxedStrategy<Step> {
    let (exec, node) = (|| 0..EXECS, || 0..32usize);
    prop_oneof![
        5 => (exec(), node(), leaf()).prop_map(|(exec, node, leaf)| Step::Patch(exec, node, leaf)),
        2 => (exec(), node(), edit()).prop_map(|(exec, node, edit)| Step::SetChild(exec, node, edit)),
        2 => (exec(), node()).prop_map(|(exec, node)| Step::Toggle(exec, node)),
        2 => (exec(), slot()).prop_map(|(exec, slot)| Step::RebindToNew(exec, slot)),
        1 => (exec(), slot(), slot()).prop_map(|(exec, old, new)| Step::Rebind(exec, old, new)),
        2 => (exec(), slot(), slot()).prop_map(|(exec, a, b)| Step::Swap(exec, a, b)),
        2 => (exec(), edit()).prop_map(|(exec, edit)| Step::Update(exec, edit)),
        2 => (exec(), edit()).prop_map(|(exec, edit)| Step::UpdateOrRebuild(exec, edit)),
    ]
    .boxed()
}

/// Running changing scripts through the manager, mostly under one key.
pub fn manager_step() -> BoxedStrategy<Step> {
    let key = || prop_oneof![2 => Just(0), 1 => 0..SCRIPTS];
    prop_oneof![
        24 => (key(), edit()).prop_map(|(key, edit)| Step::Run(key, edit)),
        1 => (key(), edit()).prop_map(|(key, edit)| Step::FailedRun(key, edit)),
        1 => (key(), slot(), slot()).prop_map(|(key, a, b)| Step::Tamper(key, a, b)),
        1 => (key(), 0..SCRIPTS).prop_map(|(key, script)| Step::Overwrite(key, script)),
    ]
    .boxed()
}

/// Steps with a mistake. They are for one thread, since work on stream 0 fails other threads' captures too.
pub fn mistaken_step() -> BoxedStrategy<Step> {
    let slips = [
        Slip::KernelByAddress,
        Slip::FloatForInteger,
        Slip::ScratchAddress,
        Slip::ForeignByAddress,
        Slip::CopyIntoInput,
        Slip::LocalVec,
        Slip::Stream0,
        Slip::CudaMalloc,
    ];
    let mistake = prop_oneof![
        1 => (FIRST_PINNED..FIRST_SCRATCH, value()).prop_map(|(slot, value)| Mistake::HostWrite(slot, value)),
        1 => slot().prop_map(Mistake::Download),
        1 => leaf().prop_map(Mistake::Eager),
        1 => (0..EXECS).prop_map(Mistake::Launch),
        1 => slot().prop_map(Mistake::Sleep),
        4 => (select(slips.to_vec()), leaf()).prop_map(|(slip, leaf)| Mistake::Miswritten(slip, leaf)),
    ];
    (select(&GRAPHS[..]), uniform(vec(op(1), 0..5)), mistake)
        .prop_map(|(mode, ops, mistake)| Step::Mistaken(mode, ops, mistake))
        .boxed()
}

pub fn any_step() -> BoxedStrategy<Step> {
    prop_oneof![
        stream_step(),
        launch_step(),
        patch_step(),
        manager_step(),
        memory_step()
    ]
    .boxed()
}

pub fn program(step: impl Strategy<Value = Step>) -> impl Strategy<Value = Program> {
    // Staying on one stream is what takes the fast paths.
    let stream = prop_oneof![Just(0), 0..STREAMS];
    (
        (0..1_000_000u64).no_shrink(),
        any::<bool>(),
        uniform((recipe(), vec(op(2), 0..12))),
        // Scripts can have as children only the graphs that exist.
        vec((Just(0), make()), 0..4),
        vec((stream, step), 0..40),
    )
        .prop_map(|(schedule, varied, scripts, first, rest)| Program {
            schedule,
            varied,
            scripts,
            steps: [first, rest].concat(),
        })
}
