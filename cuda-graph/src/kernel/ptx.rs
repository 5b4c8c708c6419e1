//! Reading from PTX what CUDA does not say about a kernel: the kinds of its parameters, and the variables that it uses.
//!
//! Mistakes in the text are left for the driver to report.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::contents::{KernelFacts, is_compilers_own};
use super::parameter::Parameter;
use super::ptx_syntax::{enclosed, is_name, names, statements, tokens};
use crate::track::Access;

/// Instructions that neither write through an address nor pass it on.
const READS: [&str; 5] = ["ld", "ldu", "prefetch", "prefetchu", "setp"];
/// Instructions that make one address out of another. Every other instruction may write through its operands.
const ARITHMETIC: [&str; 9] = [
    "mov", "cvta", "cvt", "add", "sub", "mad", "selp", "and", "or",
];

#[derive(Default)]
struct Symbols<'a> {
    functions: FxHashMap<&'a str, Function<'a>>,
    variables: FxHashMap<&'a str, Variable<'a>>,
}

struct Function<'a> {
    is_kernel: bool,
    parameters: &'a [&'a str],
    body: &'a [&'a str],
}

struct Variable<'a> {
    is_constant: bool,
    /// The variable's initial value, which may hold the addresses of other symbols.
    value: &'a [&'a str],
}

/// What one function does by itself, or what can be done with the addresses in a variable's initial value.
#[derive(Default)]
struct Effects<'a> {
    symbols: Vec<(&'a str, Access)>,
    waits: bool,
}

/// Describes each kernel, by its mangled name.
pub(super) fn kernels(ptx: &str) -> FxHashMap<Box<str>, KernelFacts> {
    let tokens = tokens(ptx);
    let symbols = Symbols::of(&tokens);
    let effects = symbols.effects();
    let mut kernels = FxHashMap::default();
    for (&name, function) in symbols.functions.iter().filter(|(_, one)| one.is_kernel) {
        let (mut seen, mut todo) = (FxHashSet::from_iter([name]), vec![name]);
        let (mut variables, mut waits) = (BTreeMap::new(), false);
        while let Some(user) = todo.pop() {
            waits |= effects[user].waits;
            for &(symbol, access) in &effects[user].symbols {
                if let Some(variable) = symbols.variables.get(symbol) {
                    let known = variables.entry(symbol).or_insert(Access::Read);
                    if access == Access::Write && !variable.is_constant {
                        *known = Access::Write;
                    }
                }
                if seen.insert(symbol) {
                    todo.push(symbol);
                }
            }
        }
        let declarations = function.parameters.split(|&token| token == ".param");
        let outputs = outputs(function.body);
        let facts = KernelFacts {
            parameters: declarations
                .skip(1)
                .map(|one| parameter(one, &outputs))
                .collect(),
            variables: (variables.into_iter())
                .map(|(symbol, access)| (symbol.into(), access))
                .collect(),
            never_waits: !waits,
        };
        kernels.insert(name.into(), facts);
    }
    kernels
}

/// The kind of a parameter. A compiler may declare only its size.
fn parameter(declaration: &[&str], outputs: &FxHashSet<&str>) -> Parameter {
    match declaration {
        _ if declaration.contains(&"[") => Parameter::Unknown,
        _ if names(declaration).any(|name| outputs.contains(name)) => Parameter::Output,
        [".f32" | ".f64", ..] => Parameter::Float,
        [".u32" | ".s32" | ".u64" | ".s64", ..] => Parameter::Integer,
        _ => Parameter::Unknown,
    }
}

/// The parameters that a kernel surely stores through: those that are the only pointer behind some store's address.
/// A launch is refused on the strength of this, so any doubt leaves a parameter out.
fn outputs<'a>(body: &'a [&'a str]) -> FxHashSet<&'a str> {
    // Each entry of `todo` is a register, and the parameter that its value comes from. `None` is any other source.
    let (mut todo, mut addresses) = (Vec::new(), Vec::new());
    let mut results = FxHashMap::<&str, Vec<&str>>::default();
    for statement in statements(body) {
        let has = |words: &[&str]| statement.iter().any(|token| words.contains(token));
        let bracket = statement.iter().position(|&token| token == "[");
        let (before, address) =
            statement[1..].split_at(bracket.unwrap_or(statement.len()).max(1) - 1);
        let (mut operands, base) = (names(before), names(address).next());
        match statement[0] {
            opcode if opcode.starts_with('.') => {}
            "st" | "red" | "atom" => {
                addresses.extend(base.filter(|_| !has(&[".param", ".shared", ".local"])));
                todo.extend(operands.map(|result| (result, None)));
            }
            "ld" | "ldu" if has(&[".u64", ".s64", ".b64"]) => {
                let source = base.filter(|_| has(&[".param"]));
                todo.extend(operands.map(|result| (result, source)));
            }
            // These give an offset or a narrow value, and never a pointer.
            "ld" | "ldu" | "mul" | "shl" | "setp" => {}
            opcode => {
                let Some(result) = operands.next() else {
                    continue;
                };
                let factors = if opcode == "mad" {
                    operands.clone().count().saturating_sub(1)
                } else {
                    0
                };
                for source in operands.skip(factors) {
                    results.entry(source).or_default().push(result);
                    // A name that is no register is the address of a symbol.
                    if !source.starts_with('%') {
                        todo.push((result, None));
                    }
                }
            }
        }
    }
    let mut sources = FxHashMap::<&str, Option<&str>>::default();
    while let Some((register, source)) = todo.pop() {
        let known = sources.get(register).copied();
        let merged = source.filter(|_| known.is_none_or(|known| known == source));
        if known != Some(merged) {
            sources.insert(register, merged);
            todo.extend(
                results
                    .get(register)
                    .into_iter()
                    .flatten()
                    .map(|&result| (result, merged)),
            );
        }
    }
    addresses
        .iter()
        .filter_map(|address| *sources.get(address)?)
        .collect()
}

impl<'a> Symbols<'a> {
    fn of(mut rest: &'a [&'a str]) -> Self {
        let mut symbols = Self::default();
        while let [first, after @ ..] = rest {
            rest = match *first {
                ".entry" | ".func" => symbols.add_function(*first == ".entry", after),
                ".global" | ".const" => {
                    let end = rest.iter().position(|&token| token == ";");
                    let (declaration, after) = rest.split_at(end.unwrap_or(rest.len()));
                    symbols.add_variables(declaration);
                    after
                }
                _ => after,
            };
        }
        symbols
    }

    /// Reads what follows `.entry` or `.func`, and returns the tokens after the function.
    fn add_function(&mut self, is_kernel: bool, mut rest: &'a [&'a str]) -> &'a [&'a str] {
        let (mut name, mut parameters) = (None, &[][..]);
        while let [first, after @ ..] = rest {
            rest = match *first {
                // The list before the name is of what the function returns.
                "(" => {
                    let (list, after) = enclosed(after, "(", ")");
                    if name.is_some() {
                        parameters = list;
                    }
                    after
                }
                ".pragma" => after.get(1..).unwrap_or_default(),
                ";" => return after,
                "{" => {
                    let (body, after) = enclosed(after, "{", "}");
                    for statement in statements(body) {
                        if matches!(statement[0], ".global" | ".const") {
                            self.add_variables(statement);
                        }
                    }
                    let function = Function {
                        is_kernel,
                        parameters,
                        body,
                    };
                    self.functions.extend(name.map(|name| (name, function)));
                    return after;
                }
                word => {
                    name = name.or(is_name(word).then_some(word));
                    after
                }
            };
        }
        rest
    }

    fn add_variables(&mut self, declaration: &'a [&'a str]) {
        let equals = declaration.iter().position(|&token| token == "=");
        let (head, value) = declaration.split_at(equals.unwrap_or(declaration.len()));
        let is_constant = head[0] == ".const";
        for name in names(head).filter(|name| !is_compilers_own(name)) {
            self.variables.insert(name, Variable { is_constant, value });
        }
    }

    fn has(&self, name: &str) -> bool {
        self.variables.contains_key(name) || self.functions.contains_key(name)
    }

    fn effects(&self) -> FxHashMap<&'a str, Effects<'a>> {
        let mut all = FxHashMap::default();
        for (&name, variable) in &self.variables {
            let reached = names(variable.value).filter(|name| self.has(name));
            let effects = Effects {
                symbols: reached.map(|name| (name, Access::Write)).collect(),
                waits: false,
            };
            all.insert(name, effects);
        }
        for (&name, function) in &self.functions {
            all.insert(name, self.effects_of(function.body));
        }
        all
    }

    fn effects_of(&self, body: &'a [&'a str]) -> Effects<'a> {
        let mut used: FxHashSet<&str> = names(body).filter(|name| self.has(name)).collect();
        // A call through a pointer may reach any function.
        if body.contains(&".callprototype") {
            let callable = self.functions.iter().filter(|(_, one)| !one.is_kernel);
            used.extend(callable.map(|(&name, _)| name));
        }
        let mut written = FxHashSet::default();
        if used.iter().any(|name| self.variables.contains_key(name)) {
            written = written_through(body);
        }
        let access = |name| {
            if written.contains(name) {
                Access::Write
            } else {
                Access::Read
            }
        };
        Effects {
            symbols: used.into_iter().map(|name| (name, access(name))).collect(),
            waits: (body.windows(2)).any(|pair| pair == ["griddepcontrol", ".wait"]),
        }
    }
}

/// The registers and symbols whose value may become an address that `body` writes to, or hands to other code.
fn written_through<'a>(body: &'a [&'a str]) -> FxHashSet<&'a str> {
    let (mut sources, mut todo) = (FxHashMap::<&str, Vec<&str>>::default(), Vec::new());
    for statement in statements(body) {
        let (opcode, mut operands) = (statement[0], names(&statement[1..]));
        if opcode.starts_with('.') || READS.contains(&opcode) {
            continue;
        }
        // Braces make a vector, which may be several results.
        if ARITHMETIC.contains(&opcode)
            && !statement.contains(&"{")
            && let Some(result) = operands.next()
        {
            sources.entry(result).or_default().extend(operands);
        } else {
            todo.extend(operands);
        }
    }
    let mut written = FxHashSet::default();
    while let Some(name) = todo.pop() {
        written.insert(name);
        todo.extend(sources.remove(name).unwrap_or_default());
    }
    written
}

#[cfg(test)]
mod tests {
    use super::Parameter::{Float, Integer, Output, Unknown};
    use super::*;

    #[test]
    fn only_scalars_with_a_declared_type_have_a_kind() {
        let ptx = ".entry k2(.param .f32 a) {}\r\n// .entry k(.param .f32 é)\n.visible .entry k (\r\n\
                   .param .u64 .ptr .global p,\t.param.f64 x, .param .align 4 .b8 s[8], .param .b32 raw, \
                   .param .f32 v[2]) .maxntid 1, 1, 1 .pragma \"nounroll\"; {}";
        let kernels = kernels(ptx);
        assert_eq!(
            *kernels["k"].parameters,
            [Integer, Float, Unknown, Unknown, Unknown]
        );
        assert_eq!(*kernels["k2"].parameters, [Float]);
    }

    #[test]
    fn a_parameter_is_an_output_only_beyond_doubt() {
        for (code, expected) in [
            (
                "cvta.to.global.u64 %c, %b; mul.wide.u32 %o, %i, 4; add.s64 %d, %c, %o; st.global.u32 [%d+4], %v;",
                [Integer, Output],
            ),
            (
                "$L: atom.global.add.u32 %v, [%a], 1; add.s64 %a, %a, 4; bra $L;",
                [Output, Integer],
            ),
            (
                "mad.lo.s64 %c, %a, %i, %b; st.u32 [%c], %v;",
                [Integer, Output],
            ),
            // The address is stored, and not stored through.
            ("st.global.u64 [%b], %a;", [Integer, Output]),
            // A compiler may reach one pointer by its distance from another.
            (
                "sub.s64 %d, %b, %a; add.s64 %c, %a, %d; st.global.u32 [%c], %v;",
                [Integer; 2],
            ),
            (
                "selp.b64 %c, %a, %b, %p; st.global.u32 [%c], %v;",
                [Integer; 2],
            ),
            // PTX that a person wrote may use a register twice.
            (
                "ld.global.u64 %a, [%a]; st.global.u32 [%a], %v;",
                [Integer; 2],
            ),
            ("mov.u64 %a, symbol; st.global.u32 [%a], %v;", [Integer; 2]),
        ] {
            let ptx = format!(
                ".entry k(.param .u64 a, .param .u64 b) {{ ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; {code} }}"
            );
            assert_eq!(*kernels(&ptx)["k"].parameters, expected, "{code}");
        }
    }

    #[test]
    fn a_variable_is_written_unless_its_address_only_reaches_loads() {
        let ptx = ".const .b8 c[8]; .global .u32 g = 1; .visible .global .b8 table[64];
            .global .u64 pointer = generic(g); .global .b8 $str[2] = {37, 0};
            .extern .func (.param .b32 r) vprintf (.param .b64 a);
            .func (.param .b32 r) bump() { griddepcontrol.wait; red.global.add.u32 [g], 1; }
            .entry nothing() { mov.u64 %a, $str; st.param.b64 [p], %a; /* g */ }
            .entry constant() { mov.u64 %a, c; st.param.b64 [p], %a; }
            .entry looks_up() {
                .loc 1 2 3
                mov.u64 %a, table; $L: @!%p add.s64 %b, %a, %i; ld.global.u32 %v, [%b+4]; st.global.u32 [%o], %v; }
            .entry stores() { $L: st.global.u32 [%b], %v; mov.u64 %a, table; { add.s64 %b, %a, %i; } bra $L; }
            .entry calls() { { call.uni (r), bump, (); } }
            .entry calls_a_pointer() { t: .callprototype ()_ (); call %f, (), t; }
            .entry follows() { ld.global.u64 %a, [pointer]; }";
        let kernels = kernels(ptx);
        let (read, write) = (Access::Read, Access::Write);
        for (kernel, expected) in [
            ("nothing", &[][..]),
            ("constant", &[("c", read)]),
            ("looks_up", &[("table", read)]),
            ("stores", &[("table", write)]),
            ("calls", &[("g", write)]),
            ("calls_a_pointer", &[("g", write)]),
            ("follows", &[("g", write), ("pointer", read)]),
        ] {
            let found = kernels[kernel].variables.iter();
            let found: Vec<_> = found.map(|(name, access)| (&**name, *access)).collect();
            assert_eq!(found, expected, "{kernel}");
            assert_eq!(kernels[kernel].never_waits, !kernel.starts_with("calls"));
        }
    }
}
