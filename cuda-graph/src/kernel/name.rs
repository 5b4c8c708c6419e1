//! Kernels' names, for people to read.

use std::borrow::Cow;

/// The C++ name in a mangled `symbol`, such as `cub::DeviceScanKernel<...>`. The parameters and the template's
/// arguments are left out, since those of a library's kernel can fill pages. Any other name is returned as it is.
pub(crate) fn readable_name(symbol: &str) -> Cow<'_, str> {
    demangle(symbol).map_or(Cow::Borrowed(symbol), Cow::Owned)
}

/// A kernel is never a member of a class, so its name is a list of namespaces and one identifier, each after its length.
fn demangle(symbol: &str) -> Option<String> {
    let symbol = symbol.strip_prefix("_Z")?;
    let nested = symbol.strip_prefix('N');
    let (mut rest, mut parts) = (nested.unwrap_or(symbol), Vec::new());
    loop {
        // An `L` marks a static function.
        let part = rest.strip_prefix('L').unwrap_or(rest);
        let digits = part.bytes().take_while(u8::is_ascii_digit).count();
        let (name, after) = part[digits..].split_at_checked(part[..digits].parse().ok()?)?;
        if !name.starts_with("_GLOBAL__N") {
            parts.push(name);
        }
        rest = after;
        if rest.starts_with('I') {
            return Some(parts.join("::") + "<...>");
        }
        if nested.is_none() || rest.starts_with('E') {
            return Some(parts.join("::"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::readable_name;

    #[test]
    fn a_mangled_name_gives_its_namespaces_and_its_identifier() {
        for (symbol, name) in [
            ("_Z5scalePfPKff", "scale"),
            ("_ZL5scale6Params", "scale"),
            ("_Z5scaleIfEvPT_", "scale<...>"),
            ("_ZN3ops3addIjLi4EEEvPT_", "ops::add<...>"),
            ("_ZN3ops12_GLOBAL__N_13addEPf", "ops::add"),
        ] {
            assert_eq!(readable_name(symbol), name);
        }
    }

    #[test]
    fn any_other_name_is_kept() {
        for name in [
            "scale",
            "",
            "_Z",
            "_Z9short",
            "_ZN3ops",
            "_Z1é",
            "_ZNSt3addEv",
        ] {
            assert_eq!(readable_name(name), name);
        }
    }
}
