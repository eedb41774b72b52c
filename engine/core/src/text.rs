/// Makes text safe for a header or a log line: control characters become spaces, and whatever
/// exceeds `max_bytes` is replaced by `...`.
pub fn one_line(text: &str, max_bytes: usize) -> String {
    const CUT: &str = "...";
    let is_cut = text.len() > max_bytes;
    let room = max_bytes.saturating_sub(if is_cut { CUT.len() } else { 0 });
    let mut line = String::new();
    for character in text.chars() {
        if line.len() + character.len_utf8() > room {
            break;
        }
        line.push(if character.is_control() {
            ' '
        } else {
            character
        });
    }
    if is_cut {
        line.push_str(CUT);
    }
    line
}

#[cfg(test)]
mod tests {
    use super::one_line;

    #[test]
    fn line_breaks_and_escapes_become_spaces() {
        assert_eq!(one_line("a\r\nb\x1b[0m", 100), "a  b [0m");
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!(one_line("ééééé", 8), "éé...");
    }
}
