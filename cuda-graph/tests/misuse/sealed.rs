use cuda_graph::{KernelArg, KernelArgs, Operand, Operands, Source, Target, View};

struct Mine;

impl KernelArgs for Mine {} //~ E0277

impl KernelArg for Mine {} //~ E0277

impl Operands for Mine { type ClosureArgs = (); } //~ E0277

impl Operand for Mine { type ClosureArgs = (); } //~ E0277

impl Source<Mine> for View<'_, u8> {} //~ E0277

// Each of the two supertraits gives an error.
impl Target<Mine> for View<'_, u8> {} //~ E0277
//~^ E0277

fn stream_taken_through_the_seal(stream: &mut impl cuda_graph::CaptureStream) {
    stream.exclusive(); //~ E0624
}

fn main() {}
