//! Splitting PTX into tokens, names and statements, with no regard to what they mean.

/// The instructions and declarations of a function, without their labels and predicates. None is empty.
pub(super) fn statements<'a>(body: &'a [&'a str]) -> impl Iterator<Item = &'a [&'a str]> {
    body.split(|&token| token == ";").filter_map(|mut rest| {
        loop {
            rest = match rest {
                ["{" | "}", rest @ ..] | [_, ":", rest @ ..] => rest,
                ["@", "!", _, rest @ ..] | ["@", _, rest @ ..] => rest,
                _ => return (!rest.is_empty()).then_some(rest),
            };
        }
    })
}

/// Splits the tokens that follow an `open` at the `close` that matches it.
pub(super) fn enclosed<'a>(
    rest: &'a [&'a str],
    open: &str,
    close: &str,
) -> (&'a [&'a str], &'a [&'a str]) {
    let mut depth = 1;
    for (at, &token) in rest.iter().enumerate() {
        depth += i32::from(token == open) - i32::from(token == close);
        if depth == 0 {
            return (&rest[..at], &rest[at + 1..]);
        }
    }
    (rest, &[])
}

pub(super) fn names<'a>(tokens: &'a [&'a str]) -> impl Iterator<Item = &'a str> + Clone {
    tokens.iter().copied().filter(|token| is_name(token))
}

pub(super) fn is_name(token: &str) -> bool {
    token.starts_with(|first: char| first.is_ascii_alphabetic() || matches!(first, '_' | '$' | '%'))
}

/// Words and punctuation. A dot begins a new word. Comments, strings and line numbers are left out.
pub(super) fn tokens(mut rest: &str) -> Vec<&str> {
    fn after<'a>(text: &'a str, end: &str) -> &'a str {
        text.split_once(end).map_or("", |(_, rest)| rest)
    }
    let continues_word = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$');
    let mut tokens = Vec::new();
    loop {
        rest = rest.trim_ascii_start();
        let len = match rest.as_bytes() {
            [] => return tokens,
            [b'/', b'/' | b'*', ..] => 2,
            [first, more @ ..] if continues_word(first) || matches!(first, b'.' | b'%') => {
                1 + more.iter().take_while(|byte| continues_word(byte)).count()
            }
            _ => rest.chars().next().map_or(1, char::len_utf8),
        };
        let (token, more) = rest.split_at(len);
        rest = match token {
            "//" | ".loc" | ".file" => after(more, "\n"),
            "/*" => after(more, "*/"),
            "\"" => after(more, "\""),
            _ => {
                tokens.push(token);
                more
            }
        };
    }
}
