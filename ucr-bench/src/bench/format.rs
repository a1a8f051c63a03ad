//! Figures and users' text, as each kind of output writes them.

use std::borrow::Cow;

use serde_json::{Map, Value};

use super::figures::{Amount, Figure};

/// The figures that the table shows, in OSU's order, which has the percentiles last.
fn shown(figures: &[Figure]) -> impl Iterator<Item = (&str, Amount)> {
    let part = |tail| figures.iter().filter(move |figure| figure.is_percentile == tail);
    part(false).chain(part(true)).filter_map(|it| Some((it.heading.as_deref()?, it.amount)))
}

pub fn table_headings(figures: &[Figure]) -> impl Iterator<Item = String> {
    shown(figures).map(|(heading, _)| heading.to_owned())
}

pub fn table_cells(figures: &[Figure]) -> impl Iterator<Item = String> {
    shown(figures).map(|(_, amount)| cell(amount, ["Fail", "Pass"]))
}

pub fn csv_keys(figures: &[Figure]) -> impl Iterator<Item = String> {
    figures.iter().map(|figure| figure.key.clone())
}

pub fn csv_cells(figures: &[Figure]) -> impl Iterator<Item = String> {
    figures.iter().map(|figure| cell(figure.amount, ["false", "true"]))
}

/// No cell starts with a user's text, so a spreadsheet takes none for a formula.
pub fn csv_line(cells: impl Iterator<Item = String>) -> String {
    let quote = |cell: String| match cell.contains([',', '"', ';']) {
        true => format!("\"{}\"", cell.replace('"', "\"\"")),
        false => cell,
    };
    cells.map(quote).collect::<Vec<_>>().join(",") + "\n"
}

pub fn json_row(size: usize, figures: &[Figure]) -> Map<String, Value> {
    let figures = figures.iter().map(|figure| {
        let value = match figure.amount {
            Amount::Count(count) => count.into(),
            Amount::Passed(passed) => passed.into(),
            amount => amount.number().into(),
        };
        (figure.key.clone(), value)
    });
    [("size".to_owned(), size.into())].into_iter().chain(figures).collect()
}

fn cell(amount: Amount, verdicts: [&str; 2]) -> String {
    match amount {
        Amount::Microseconds(figure) | Amount::Ratio(figure) => format!("{figure:.3}"),
        Amount::PerSecond(figure) | Amount::Mebibytes(figure) | Amount::Percent(figure) => {
            format!("{figure:.2}")
        }
        Amount::Count(count) => count.to_string(),
        Amount::Passed(passed) => verdicts[usize::from(passed)].to_owned(),
    }
}

/// One word for a shell. It has no line break, nor any other character that XML forbids.
pub fn shell_word(text: &str) -> Cow<'_, str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "%+,-./:=@_".contains(c);
    let is_unprintable = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    if !text.is_empty() && text.chars().all(is_plain) {
        return text.into();
    }
    if !text.contains(is_unprintable) {
        return format!("'{}'", text.replace('\'', r"'\''")).into();
    }
    let escape = |c: char| match c {
        '\'' | '\\' => format!("\\{c}"),
        _ if is_unprintable(c) => format!("\\u{:04x}", u32::from(c)),
        _ => c.to_string(),
    };
    format!("$'{}'", String::from_iter(text.chars().map(escape))).into()
}

/// Settings as they are typed before a command.
pub fn assignments<'a>(settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let words = settings.into_iter().map(|(name, value)| format!("{name}={}", shell_word(value)));
    words.collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_back_any_word() {
        for text in ["", "a,b", "^tcp", "it's $HOME; `id` \"*\"", "two\nlines\\n '\u{1}"] {
            let word = shell_word(text);
            assert!(!word.contains(char::is_control), "{word}");
            let mut shell = std::process::Command::new("bash");
            let printed = shell.args(["-c", &format!("printf '[%s]' {word}")]).output().unwrap();
            assert_eq!(String::from_utf8_lossy(&printed.stdout), format!("[{text}]"));
        }
    }
}
