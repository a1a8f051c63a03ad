//! Slurm's node lists, such as `rack[1-2]n[01-04,07],login`.

/// The first name in `list`, or `None` if that entry is malformed. Nothing is expanded, so the
/// cost does not depend on the number of nodes.
pub fn first(list: &str) -> Option<String> {
    let separates = |c: char| c == ',' || c.is_whitespace();
    let mut rest = list.trim_start_matches(separates);
    let mut name = String::new();
    loop {
        let end = rest.find(|c| separates(c) || c == '[' || c == ']').unwrap_or(rest.len());
        let (literal, tail) = rest.split_at(end);
        name.push_str(literal);
        let Some(bracketed) = tail.strip_prefix('[') else {
            return (!name.is_empty() && !tail.starts_with(']')).then_some(name);
        };
        let (ranges, after) = bracketed.split_once(']')?;
        // Machines with several dimensions write boxes as `000x133`, with digits in base 36.
        let bounds = || ranges.split([',', '-', 'x']);
        let digit = |c: char| c.is_ascii_digit() || c.is_ascii_uppercase();
        if bounds().any(|bound| bound.is_empty() || !bound.chars().all(digit)) {
            return None;
        }
        name.push_str(bounds().next()?);
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::first;

    #[test]
    fn finds_the_first_name_of_every_form() {
        for (list, name) in [
            ("node7", "node7"),
            ("b,a", "b"),
            ("b a", "b"),
            ("node[08-10]", "node08"),
            ("node[5,1-3],gpu[1-2]", "node5"),
            ("login,node[1-2]", "login"),
            ("rack[2-3]n[007-009,011]", "rack2n007"),
            ("gpu-a-[10-12]-ib.example", "gpu-a-10-ib.example"),
            ("[1-4]", "1"),
            ("box[0A0x1B3]", "box0A0"),
        ] {
            assert_eq!(first(list).as_deref(), Some(name), "{list}");
        }
    }

    #[test]
    fn refuses_malformed_lists() {
        for list in ["", ",", "n[1-2", "n1]", "n[]", "n[1-]", "n[a-b]", "n[[1]]"] {
            assert_eq!(first(list), None, "{list}");
        }
    }
}
