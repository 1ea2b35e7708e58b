//! ImageNet's class names, and the ranking of a network's logits.

use std::sync::LazyLock;

/// Each line lists a class's synonyms, of which the first is the usual name.
static LABELS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let lines = include_str!("../assets/imagenet-labels.txt").lines();
    lines.map(|line| line.split_once(',').map_or(line, |(first, _)| first)).collect()
});

/// One class, and how likely the network thinks it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    /// The class's position among the logits.
    pub index: usize,
    /// The class's name, such as `tiger cat`.
    pub label: &'static str,
    /// The softmax of the class's logit.
    pub probability: f32,
}

/// The `count` likeliest classes for one image's logits, best first and ties in order of index.
///
/// NaN logits rank last. A NaN or an overflow makes every probability NaN, so that a network that
/// has failed does not look confident.
pub fn top(logits: &[f32], count: usize) -> Vec<Prediction> {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let weight = |logit: f32| (f64::from(logit) - f64::from(largest)).exp();
    let total: f64 = logits.iter().map(|&logit| weight(logit)).sum();

    let mut ranked: Vec<_> = logits.iter().zip(LABELS.iter()).enumerate().collect();
    ranked.sort_by(|(_, (a, _)), (_, (b, _))| a.is_nan().cmp(&b.is_nan()).then(b.total_cmp(a)));
    ranked
        .into_iter()
        .take(count)
        .map(|(index, (&logit, &label))| Prediction {
            index,
            label,
            probability: (weight(logit) / total) as f32,
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn indices(logits: &[f32], count: usize) -> Vec<usize> {
        top(logits, count).iter().map(|prediction| prediction.index).collect()
    }

    #[test]
    fn names_every_class() {
        assert_eq!(LABELS.len(), 1000);
        assert_eq!([LABELS[0], LABELS[282], LABELS[999]], ["tench", "tiger cat", "toilet tissue"]);
    }

    #[test]
    fn labels_the_coffee_from_reference_logits() {
        let golden: serde_json::Value =
            serde_json::from_slice(include_bytes!("../tests/data/logits.json")).unwrap();
        let logits = golden["resnet50"]["coffee.png"].clone();
        let best = top(&serde_json::from_value::<Vec<f32>>(logits).unwrap(), 5);
        assert_eq!((best.len(), best[0].index, best[0].label), (5, 967, "espresso"));
    }

    #[test]
    fn probabilities_cover_all_classes_and_do_not_overflow() {
        let best = top(&[1000.0, 1002.0, 1001.0], 2);
        assert_eq!((best.len(), best[0].label, best[1].index), (2, "goldfish", 2));
        assert!((best[0].probability - 0.665_241).abs() < 1e-6);
        assert!((best[1].probability - 0.244_728).abs() < 1e-6);
    }

    #[test]
    fn ranks_ties_by_index_and_nan_last() {
        assert_eq!(indices(&[1.0, 2.0, 1.0], 9), [1, 0, 2]);
        assert_eq!(indices(&[f32::NAN, f32::NEG_INFINITY, 0.0, f32::INFINITY], 4), [3, 2, 1, 0]);
        assert!(top(&[f32::NAN, 1.0], 1)[0].probability.is_nan());
        assert!(top(&[], 5).is_empty());
    }
}
