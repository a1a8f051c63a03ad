//! From the rounds of one variant at one size to its medians, and its ratio to the first variant.

use crate::bench::chart::{Point, Spread};
use crate::bench::figures::{Amount, Figure};

/// The figures of one round.
pub type Round = Vec<Figure>;

/// The median of each figure, the spread of the main one, and the ratios if there is a `first`
/// variant to compare with.
pub fn summarize(rounds: &[Round], first: Option<&[Round]>) -> (Vec<Figure>, Point) {
    let median_of = |(index, figure): (usize, &Figure)| {
        let spread = Spread::of(rounds.iter().map(|round| round[index].amount.number()));
        let amount = match figure.amount {
            Amount::Microseconds(_) => Amount::Microseconds(spread.median),
            Amount::PerSecond(_) => Amount::PerSecond(spread.median),
            Amount::Mebibytes(_) => Amount::Mebibytes(spread.median),
            Amount::Percent(_) => Amount::Percent(spread.median),
            Amount::Ratio(_) => Amount::Ratio(spread.median),
            Amount::Count(_) => Amount::Count(spread.median as u64),
            Amount::Passed(_) => Amount::Passed(spread.least > 0.0),
        };
        Figure { amount, ..figure.clone() }
    };
    let mut figures = Vec::from_iter(rounds[0].iter().enumerate().map(median_of));
    let own = Spread::of(rounds.iter().map(|round| compared(round)));
    let percent = Amount::Percent(100.0 * (own.most - own.least) / own.median);
    figures.push(Figure::new("spread_percent", "Spread(%)", percent));
    let ratio = first.map(|first| {
        Spread::of(rounds.iter().zip(first).map(|(own, first)| compared(own) / compared(first)))
    });
    if let Some(Spread { median, least, most }) = ratio {
        figures.push(Figure::new("ratio", "Ratio", Amount::Ratio(median)));
        figures.push(Figure::new("min_ratio", "Min Ratio", Amount::Ratio(least)));
        figures.push(Figure::new("max_ratio", "Max Ratio", Amount::Ratio(most)));
    }
    let figure = Spread::of(rounds.iter().map(|round| round[0].amount.number()));
    (figures, Point { figure, ratio })
}

/// The main figure. The message rate stands in for a bandwidth, which is 0 at size 0.
fn compared(round: &[Figure]) -> f64 {
    round.iter().find(|figure| figure.key == "messages_per_s").unwrap_or(&round[0]).amount.number()
}

#[cfg(test)]
mod tests {
    use super::Amount::*;
    use super::*;

    fn rounds(times: &[f64]) -> Vec<Round> {
        let round = |&time: &f64| {
            vec![Figure::new("t", "", Microseconds(time)), Figure::new("c", "", Passed(time < 8.0))]
        };
        times.iter().map(round).collect()
    }

    #[test]
    fn a_ratio_pairs_the_rounds_and_one_failed_round_fails_the_check() {
        let (figures, _) = summarize(&rounds(&[2.0, 8.0, 3.0]), Some(&rounds(&[1.0, 2.0, 3.0])));
        assert_eq!(
            Vec::from_iter(figures.iter().map(|figure| figure.amount)),
            [Microseconds(3.0), Passed(false), Percent(200.0), Ratio(2.0), Ratio(1.0), Ratio(4.0)]
        );
    }

    #[test]
    fn the_median_of_an_even_number_of_rounds_lies_between_the_middle_two() {
        assert_eq!(summarize(&rounds(&[7.0, 1.0, 2.0, 4.0]), None).0[0].amount, Microseconds(3.0));
    }
}
