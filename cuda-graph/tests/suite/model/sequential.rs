//! The meaning of a program: its operations, one by one, on plain arrays.

use cuda_graph::NodeId;

use super::program::{Form, Kind, LEN};

/// A buffer's identity, which no other ever has, and the first element used.
#[derive(Clone, Copy)]
pub struct Place(pub usize, pub usize);

#[derive(Clone)]
pub struct Write {
    pub kind: Kind,
    pub to: Place,
    pub from: Option<Place>,
    pub len: usize,
    pub value: u32,
    pub enabled: bool,
    /// None for one that programs must leave alone.
    pub node: Option<NodeId>,
}

#[derive(Clone)]
pub enum Effect {
    Write(Write),
    /// The node, and the script that it came from.
    Child(NodeId, usize, Vec<Effect>),
    Branch(Form, Place, Vec<Vec<Effect>>),
}

#[derive(Default)]
pub struct Memory(pub Vec<[u32; LEN]>);

/// The factor in every mix.
pub const FACTOR: u32 = 3;

pub fn mix(to: &mut [u32], from: &[u32], value: u32) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = to
            .wrapping_mul(FACTOR)
            .wrapping_add(from)
            .wrapping_add(value);
    }
}

/// What an upload of `value` holds.
pub fn ramp(value: u32) -> [u32; LEN] {
    std::array::from_fn(|index| value + index as u32 % 3)
}

impl Memory {
    pub fn add(&mut self, contents: [u32; LEN]) -> usize {
        self.0.push(contents);
        self.0.len() - 1
    }

    pub fn run(&mut self, effects: &[Effect]) {
        for effect in effects {
            match effect {
                Effect::Write(write) if write.enabled => self.write(write),
                Effect::Write(_) => {}
                Effect::Child(.., effects) => self.run(effects),
                Effect::Branch(form, test, bodies) => self.branch(*form, *test, bodies),
            }
        }
    }

    fn write(&mut self, write: &Write) {
        let from = write.from.map_or_else(
            || ramp(write.value).to_vec(),
            |from| self.0[from.0][from.1..].to_vec(),
        );
        let to = &mut self.0[write.to.0][write.to.1..][..write.len];
        match write.kind {
            Kind::Copy | Kind::Upload => to.copy_from_slice(&from[..write.len]),
            Kind::Fill | Kind::SlowFill => to.fill(write.value),
            _ => mix(to, &from, write.value),
        }
    }

    fn branch(&mut self, form: Form, test: Place, bodies: &[Vec<Effect>]) {
        let turns = if let Form::While(cap) = form { cap } else { 1 };
        for _ in 0..turns {
            let value = self.0[test.0][test.1];
            let case = match form {
                Form::Switch => value as usize,
                _ => usize::from(value == 0),
            };
            self.run(bodies.get(case).map_or(&[], |body| body));
        }
    }
}

/// Visits every effect, those in bodies included, and those in children if asked.
pub fn visit(effects: &mut [Effect], children: bool, each: &mut dyn FnMut(&mut Effect)) {
    for effect in effects {
        each(effect);
        match effect {
            Effect::Child(.., inner) if children => visit(inner, true, each),
            Effect::Branch(.., bodies) => bodies
                .iter_mut()
                .for_each(|body| visit(body, children, each)),
            _ => {}
        }
    }
}

/// Counts effects at every depth.
pub fn count(effects: &mut [Effect], wanted: impl Fn(&Effect) -> bool) -> usize {
    let mut found = 0;
    visit(effects, true, &mut |effect| {
        found += usize::from(wanted(effect))
    });
    found
}

/// Puts `rename(buffer)` in the place of every buffer.
pub fn rename(effects: &mut [Effect], rename: impl Fn(usize) -> usize) {
    visit(effects, true, &mut |effect| match effect {
        Effect::Write(write) => write
            .from
            .iter_mut()
            .chain([&mut write.to])
            .for_each(|place| place.0 = rename(place.0)),
        Effect::Branch(_, test, _) => test.0 = rename(test.0),
        Effect::Child(..) => {}
    });
}

/// Changes one of the graph's own nodes that are `wanted`. The position wraps around.
pub fn with_node<T>(
    effects: &mut [Effect],
    position: usize,
    wanted: impl Fn(&Effect) -> bool,
    mut change: impl FnMut(&mut Effect) -> T,
) -> Option<T> {
    let (mut total, mut seen, mut result) = (0, 0, None);
    visit(effects, false, &mut |effect| {
        total += usize::from(wanted(effect))
    });
    visit(effects, false, &mut |effect| {
        if wanted(effect) {
            if seen == position % total {
                result = Some(change(effect));
            }
            seen += 1;
        }
    });
    result
}
