//! Stored text comes from a service's clients, so it must not act on a terminal or a shell.
//!
//! The escapes are those of Rust's `{:?}`, which the logs use too.

/// Whether a terminal shows this as it is. Control, bidi and invisible characters are not.
pub fn is_printable(letter: char) -> bool {
    matches!(letter, '\\' | '\'' | '"') || letter.escape_debug().len() == 1
}

/// Text for reading, on one line.
pub fn sentence(text: &str) -> String {
    let shown = |letter: char| match is_printable(letter) {
        true => letter.to_string(),
        false => letter.escape_debug().to_string(),
    };
    text.chars().map(shown).collect()
}

/// Text as one word that is safe to paste into a shell, and that [`undo`] reads back from there.
pub fn word(text: &str) -> String {
    let is_plain = |it: char| it.is_alphanumeric() && is_printable(it) || ":_-./@%+,".contains(it);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text.to_owned();
    }
    format!("'{}'", sentence(&text.replace('\\', r"\\")).replace('\'', r"\u{27}"))
}

/// The text that `quoted` stands for, if it is in quotes of either kind.
pub fn unquote(quoted: &str) -> Option<String> {
    let inside = |quote| quoted.strip_circumfix(quote, quote);
    undo(inside('"').or_else(|| inside('\''))?)
}

/// The text that `escaped` stands for, if its escapes are valid. A JSON log has JSON's.
pub fn undo(escaped: &str) -> Option<String> {
    undo_rust(escaped).or_else(|| serde_json::from_str(&format!("\"{escaped}\"")).ok())
}

fn undo_rust(mut escaped: &str) -> Option<String> {
    let mut text = String::new();
    while let Some((before, after)) = escaped.split_once('\\') {
        let (kind, rest) = after.split_at_checked(1)?;
        escaped = rest;
        text.push_str(before);
        text.push(match kind {
            "0" => '\0',
            "n" => '\n',
            "r" => '\r',
            "t" => '\t',
            "\\" | "'" | "\"" => kind.chars().next()?,
            "u" => {
                let (digits, rest) = rest.strip_prefix('{')?.split_once('}')?;
                escaped = rest;
                char::from_u32(u32::from_str_radix(digits, 16).ok()?)?
            }
            _ => return None,
        });
    }
    Some(text + escaped)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_is_shown_harmlessly_and_read_back_from_a_list_or_a_log() {
        let letters = "au{}7n é注\\'\"$`\0\t\n\r\x1b\x7f\u{9b}\u{301}\u{202e}\u{2066}\u{2028}";
        let letters: Vec<_> = letters.chars().collect();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let length = random.usize(..8);
            let text: String = (0..length).map(|_| *random.choice(&letters).unwrap()).collect();
            let shown = word(&text);
            assert!(shown.chars().all(|it| matches!(it, ' '..='~' | 'é' | '注')), "{shown:?}");
            assert!(!shown.trim_matches('\'').contains('\''), "{shown:?}");
            assert_eq!(unquote(&shown).unwrap_or(shown), text);
            assert_eq!(unquote(&format!("{text:?}")).unwrap(), text);
            assert_eq!(unquote(&serde_json::to_string(&text).unwrap()).unwrap(), text);
        }
    }
}
