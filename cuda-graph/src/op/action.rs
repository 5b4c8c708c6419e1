//! What an operation is.

use std::sync::Arc;

use super::{Arg, HostCall, given, positions_of};
use crate::device::{Device, Event};
use crate::error::{Result, bail};
use crate::kernel::{Kernel, KernelInfo, LaunchConfig};
use crate::memory::{Region, SharedRef};
use crate::raw::{CopyRows, Fact, RawGraph};
use crate::track::Span;

/// An action and its arguments, which name all the memory that it uses.
#[derive(Clone, Copy)]
pub(crate) struct Op<'a> {
    pub(crate) action: &'a Action<'a>,
    pub(crate) args: &'a [Arg<'a>],
}

#[derive(Clone)]
pub(crate) enum Action<'a> {
    Kernel(SharedRef<'a, KernelInfo>, LaunchConfig),
    /// Arguments: source, target.
    Copy(Option<CopyRows>),
    /// Arguments: target, then the pattern as a value or in a snapshot. With no kernel, it is
    /// one of CUDA's own fills.
    Fill(Option<&'static Kernel>),
    Host(Arc<HostCall>),
    Child(Arc<RawGraph>),
    /// Other code's work, with no graph of its own if it went straight into a capture.
    Foreign(Option<Arc<ForeignGraph>>),
    Empty,
    Record(Event),
    Wait(Event),
    /// Argument: the handle. The bodies are scopes of the recording.
    Conditional(ConditionalKind, Box<[u32]>),
    /// A node that other code made, by its `cudaGraphNodeType`.
    Opaque(u32),
}

impl CopyRows {
    /// Whether two sides that start `distance` apart are different columns of one matrix.
    fn are_side_by_side(self, distance: usize) -> bool {
        let pitch = self.source_pitch;
        pitch == self.target_pitch
            && (self.width..=pitch - self.width).contains(&(distance % pitch))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConditionalKind {
    If,
    While,
    Switch,
}

/// Foreign work, captured as a child graph.
pub(crate) struct ForeignGraph {
    pub(crate) graph: Arc<RawGraph>,
    pub(crate) key: Option<u64>,
    /// The addresses and lengths that it was given.
    pub(crate) spans: Box<[(usize, usize)]>,
    pub(crate) facts: Box<[Fact]>,
    /// The buffers that it uses without having declared them. They end its node's arguments.
    pub(crate) undeclared: Vec<Arg<'static>>,
}

impl Kernel {
    pub(crate) fn action(&self, config: LaunchConfig) -> Action<'_> {
        Action::Kernel(SharedRef::Borrowed(&self.0), config)
    }
}

impl Action<'_> {
    pub(crate) fn to_static(&self) -> Action<'static> {
        match self {
            Self::Kernel(function, config) => Action::Kernel(function.to_static(), *config),
            Self::Copy(rows) => Action::Copy(*rows),
            Self::Fill(kernel) => Action::Fill(*kernel),
            Self::Host(call) => Action::Host(call.clone()),
            Self::Child(graph) => Action::Child(graph.clone()),
            Self::Foreign(foreign) => Action::Foreign(foreign.clone()),
            Self::Empty => Action::Empty,
            Self::Record(event) => Action::Record(event.clone()),
            Self::Wait(event) => Action::Wait(event.clone()),
            Self::Conditional(branching, bodies) => Action::Conditional(*branching, bodies.clone()),
            Self::Opaque(kind) => Action::Opaque(*kind),
        }
    }

    /// Whether the action is this very launch, arguments aside.
    #[inline(always)]
    pub(crate) fn launches(&self, function: &Arc<KernelInfo>, config: &LaunchConfig) -> bool {
        let Self::Kernel(own, shape) = self else {
            return false;
        };
        (Arc::ptr_eq(own, function) || own.same(function)) && shape.same(config)
    }

    pub(crate) fn same(&self, other: &Action<'_>) -> bool {
        match (self, other) {
            (_, Action::Kernel(function, config)) => self.launches(function, config),
            (Self::Copy(a), Action::Copy(b)) => a == b,
            (Self::Fill(a), Action::Fill(b)) => a.is_some() == b.is_some(),
            (Self::Host(a), Action::Host(b)) => Arc::ptr_eq(a, b),
            (Self::Child(a), Action::Child(b)) => Arc::ptr_eq(a, b),
            (Self::Foreign(Some(a)), Action::Foreign(Some(b))) => Arc::ptr_eq(a, b),
            (Self::Empty, Action::Empty) => true,
            (Self::Record(a), Action::Record(b)) | (Self::Wait(a), Action::Wait(b)) => {
                a.as_raw() == b.as_raw()
            }
            (Self::Conditional(a, x), Action::Conditional(b, y)) => a == b && x == y,
            _ => false,
        }
    }

    /// The graph that it embeds.
    pub(crate) fn graph(&self) -> Option<&Arc<RawGraph>> {
        match self {
            Self::Child(graph) => Some(graph),
            Self::Foreign(foreign) => foreign.as_ref().map(|foreign| &foreign.graph),
            _ => None,
        }
    }

    /// How many nodes the action makes, with those of any graph that it embeds.
    pub(crate) fn nodes(&self) -> usize {
        1 + self.graph().map_or(0, |child| child.summary.nodes)
    }

    /// Whether the action owns something that only an exec's launches can say is no longer in use. Buffers
    /// and modules find that out for themselves.
    pub(crate) fn outlives_launch(&self) -> bool {
        matches!(
            self,
            Self::Host(_) | Self::Child(_) | Self::Record(_) | Self::Wait(_)
        )
    }
}

impl<'a> Op<'a> {
    #[inline(always)]
    pub(crate) fn new(action: &'a Action<'a>, args: &'a [Arg<'a>]) -> Self {
        Self { action, args }
    }

    /// The memory of a copy's or a fill's argument.
    pub(crate) fn region(&self, index: usize) -> &'a Region<'a> {
        let memory = self.args[index].memory();
        memory.expect("a copy's and a fill's operands are memory").0
    }

    /// CUDA has no node for a copy or a fill of nothing.
    pub(crate) fn does_nothing(&self) -> bool {
        match self.action {
            Action::Copy(_) | Action::Fill(_) => self.region(0).span.is_empty(),
            action => matches!(action, Action::Empty),
        }
    }

    /// Refuses another device's things, and a launch that does not fit its kernel.
    #[inline]
    pub(crate) fn check(&self, device: Device) -> Result<()> {
        for one in self.args.iter().filter_map(Arg::as_use) {
            device.expect(one.resource.device, "buffer")?;
        }
        self.check_action(device)
    }

    /// [`check`](Self::check), less the devices of its buffers.
    #[inline]
    pub(super) fn check_action(&self, device: Device) -> Result<()> {
        match self.action {
            Action::Kernel(function, config) => {
                device.expect(function.device, "kernel")?;
                function.check(config, self.args.iter().filter_map(Arg::size))?;
                self.check_l2_window(config)
                    .map_err(|error| function.name_in(error))
            }
            Action::Copy(rows) => self.check_copy(*rows),
            Action::Record(event) => device.expect(event.device(), "event"),
            _ => Ok(()),
        }
    }

    /// The argument that its L2 window lies on, if it is a launch that has one.
    pub(crate) fn l2_argument(&self) -> Option<&'a Arg<'a>> {
        let Action::Kernel(_, config) = self.action else {
            return None;
        };
        let index = config.attributes.l2_window?.argument.into();
        Some(&self.args[positions_of(given(self.args), index)?.start])
    }

    /// The addresses of that argument, or none.
    pub(super) fn l2_span(&self, address: &impl Fn(&Region<'_>) -> usize) -> Span {
        let memory = self.l2_argument().and_then(Arg::memory);
        memory.map_or(Span::new(0, 0), |(region, _)| {
            Span::new(address(region), region.usable_len())
        })
    }

    #[inline]
    fn check_l2_window(&self, config: &LaunchConfig) -> Result<()> {
        let Some(window) = config.attributes.l2_window else {
            return Ok(());
        };
        if !self
            .l2_argument()
            .and_then(Arg::memory)
            .is_some_and(|(region, _)| region.kind().is_memory())
        {
            bail!(
                InvalidArgument,
                "the L2 window is on argument {}, which is not a buffer",
                window.argument
            );
        }
        if !(0.0..=1.0).contains(&window.hit_ratio()) {
            bail!(
                InvalidArgument,
                "the L2 window's hit ratio is {}, but must be from 0 to 1",
                window.hit_ratio()
            );
        }
        Ok(())
    }

    fn check_copy(&self, rows: Option<CopyRows>) -> Result<()> {
        let (source, target) = (self.region(0), self.region(1));
        // The borrow checker rules this out, except for raw memory wrapped twice.
        if let (Some(from), Some(to)) = (source.address(), target.address())
            && from < to + target.span.len()
            && to < from + source.span.len()
            && !rows.is_some_and(|rows| rows.are_side_by_side(from.abs_diff(to)))
        {
            bail!(
                InvalidArgument,
                "the source and the target of the copy overlap"
            );
        }
        Ok(())
    }
}
