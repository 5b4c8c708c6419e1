//! Random programs of other code's, which have no races, and what they compute.

use fastrand::Rng;

use crate::interop::import::library::LEN;

pub const STREAMS: usize = 3;

/// Memory is numbered: the declared input, the declared output, two allocations that the closure holds, and then
/// the temporaries.
pub const INPUT: usize = 0;
pub const OUTPUT: usize = 1;
pub const FIRST_TEMPORARY: usize = 4;

/// Some elements of some memory.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub memory: usize,
    pub start: usize,
    pub len: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Work {
    Set(u8),
    Copy(Part),
    /// With plain pointers.
    Mix(Part),
    /// With pointers in a struct, one of them past the end, and a number: the address that this memory had in the
    /// first capture.
    Blend(Part, usize),
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Allocate(usize),
    Free(usize),
    /// Waits for another stream.
    Wait(usize),
    Write(Part, Work),
}

#[derive(Debug)]
pub struct Program {
    /// Each with its stream. Stream 0 is the closure's own.
    pub steps: Vec<(usize, Step)>,
    /// The length of each memory.
    pub lens: Vec<usize>,
}

impl Part {
    pub fn overlaps(self, other: Self) -> bool {
        self.memory == other.memory
            && self.start < other.start + other.len
            && other.start < self.start + self.len
    }
}

impl Work {
    pub fn source(self) -> Option<Part> {
        match self {
            Self::Set(_) => None,
            Self::Copy(part) | Self::Mix(part) | Self::Blend(part, _) => Some(part),
        }
    }
}

/// Adds steps, with the waits that keep them from racing and few others.
struct Generator {
    random: Rng,
    streams: usize,
    program: Program,
    live: Vec<usize>,
    /// For each stream, how many of the program's steps it has waited for on each stream.
    waited: [[usize; STREAMS]; STREAMS],
    /// Each use so far: its step, its stream, and whether it wrote.
    uses: Vec<(usize, usize, Part, bool)>,
}

impl Generator {
    fn wait(&mut self, stream: usize, other: usize) {
        self.program.steps.push((stream, Step::Wait(other)));
        self.waited[other][other] = self.program.steps.len();
        self.waited[stream] =
            std::array::from_fn(|at| self.waited[stream][at].max(self.waited[other][at]));
    }

    fn add(&mut self, stream: usize, step: Step, written: Part, read: Option<Part>) {
        for at in 0..self.uses.len() {
            let (earlier, on, part, wrote) = self.uses[at];
            let conflicts =
                part.overlaps(written) || (wrote && read.is_some_and(|read| read.overlaps(part)));
            if conflicts && on != stream && self.waited[stream][on] <= earlier {
                self.wait(stream, on);
            }
        }
        let at = self.program.steps.len();
        self.uses.push((at, stream, written, true));
        self.uses.extend(read.map(|read| (at, stream, read, false)));
        self.program.steps.push((stream, step));
    }

    fn write(&mut self, stream: usize, target: Part, work: Work) {
        self.add(stream, Step::Write(target, work), target, work.source());
    }

    fn whole(&self, memory: usize) -> Part {
        let len = self.program.lens[memory];
        Part {
            memory,
            start: 0,
            len,
        }
    }

    /// Often at the very start or the very end.
    fn part(&mut self, memory: usize, len: usize) -> Part {
        let last = self.program.lens[memory] - len;
        let start = [0, last, self.random.usize(..=last)][self.random.usize(..3)];
        Part { memory, start, len }
    }

    fn free(&mut self, stream: usize, temporary: usize) {
        self.live.retain(|&memory| memory != temporary);
        // What it held must show in the result.
        let len = self.program.lens[temporary].min(LEN);
        let (target, source) = (self.part(OUTPUT, len), self.part(temporary, len));
        self.write(stream, target, Work::Mix(source));
        self.add(stream, Step::Free(temporary), self.whole(temporary), None);
    }

    fn step(&mut self) {
        let stream = self.random.usize(..self.streams);
        let [to, from] =
            [OUTPUT + 1, INPUT].map(|first| self.live[self.random.usize(first..self.live.len())]);
        let most = self.program.lens[to].min(self.program.lens[from]);
        let len = [most, self.random.usize(1..=most)][self.random.usize(..2)];
        let (target, mut source) = (self.part(to, len), self.part(from, len));
        if source.overlaps(target) {
            source = target;
        }
        // A copy or a fill of held memory orders everything, so most programs should have none.
        let is_held = [to, from]
            .iter()
            .any(|memory| (OUTPUT + 1..FIRST_TEMPORARY).contains(memory));
        let may_transfer = !is_held || self.random.u8(..8) == 0;
        let work = match self.random.u8(..12) {
            0..3 => {
                let temporary = self.program.lens.len();
                self.program
                    .lens
                    .push([LEN, LEN, 2 * LEN, 5, 200][self.random.usize(..5)]);
                self.live.push(temporary);
                let (whole, byte) = (self.whole(temporary), self.random.u8(..));
                self.add(stream, Step::Allocate(temporary), whole, None);
                return self.write(stream, whole, Work::Set(byte));
            }
            3..5 if to >= FIRST_TEMPORARY => return self.free(stream, to),
            5 if may_transfer => Work::Set(self.random.u8(..)),
            6 if may_transfer && !source.overlaps(target) => Work::Copy(source),
            7 | 8 => Work::Mix(source),
            _ => Work::Blend(source, self.random.usize(..self.program.lens.len())),
        };
        self.write(stream, target, work);
    }
}

impl Program {
    pub fn random(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (streams, steps) = (random.usize(1..=STREAMS), random.usize(1..80));
        let mut generator = Generator {
            random,
            streams,
            program: Self {
                steps: Vec::new(),
                lens: vec![LEN; FIRST_TEMPORARY],
            },
            live: (0..FIRST_TEMPORARY).collect(),
            waited: Default::default(),
            uses: Vec::new(),
        };
        (1..streams).for_each(|stream| generator.wait(stream, 0));
        (0..steps).for_each(|_| generator.step());
        while let Some(&temporary) = generator.live.get(FIRST_TEMPORARY) {
            generator.free(0, temporary);
        }
        for held in OUTPUT + 1..FIRST_TEMPORARY {
            generator.write(0, generator.whole(OUTPUT), Work::Mix(generator.whole(held)));
        }
        (1..streams).for_each(|stream| generator.wait(0, stream));
        generator.program
    }

    /// The steps that become nodes, in order.
    pub fn writes(&self) -> impl Iterator<Item = (Part, Work)> {
        self.steps.iter().filter_map(|&(_, step)| match step {
            Step::Write(target, work) => Some((target, work)),
            _ => None,
        })
    }

    /// Runs it on the host, one step after another. `addresses` are those of the first capture.
    pub fn compute(&self, memory: &mut Vec<Vec<u32>>, addresses: &[u64]) {
        memory.truncate(FIRST_TEMPORARY);
        memory.extend(self.lens[FIRST_TEMPORARY..].iter().map(|&len| vec![0; len]));
        for (target, work) in self.writes() {
            for at in 0..target.len {
                let old = memory[target.memory][target.start + at];
                let read = |part: Part| memory[part.memory][part.start + at];
                let mixed = |part| old.wrapping_mul(3).wrapping_add(read(part));
                memory[target.memory][target.start + at] = match work {
                    Work::Set(byte) => u32::from_ne_bytes([byte; 4]),
                    Work::Copy(source) => read(source),
                    Work::Mix(source) => mixed(source),
                    Work::Blend(source, like) => {
                        let number = addresses[like];
                        mixed(source)
                            .wrapping_add(number as u32)
                            .wrapping_add((number >> 32) as u32)
                    }
                };
            }
        }
    }
}
