use proptest::prelude::*;

use super::*;

const PAGE: usize = 4;
const REGION: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Byte {
    Hole,
    Live,
    Free(Option<Stamp>),
}

proptest! {
    /// The reference keeps the state of every byte of two adjacent regions.
    #[test]
    fn blocks_never_overlap_and_keep_their_stamps(
        steps in prop::collection::vec((0..7u8, 1..14usize, 0..3u32), 1..120),
    ) {
        let mut heap = Heap::default();
        heap.add_region(0..REGION, false);
        heap.add_region(REGION..2 * REGION, false);
        let mut bytes = [Byte::Hole; 2 * REGION];
        let mut live: Vec<Range<usize>> = Vec::new();
        let mut finished = 0;
        for (number, (action, len, timeline)) in (1..).zip(steps) {
            let address = match action {
                0 => heap.best_fit(len, Some(timeline)),
                1 => heap.oldest_busy(len),
                2 => heap.find_run(len, true, |stamp| stamp.timeline == timeline).inspect(|&start| {
                    for hole in heap.holes_in(start..start + len, PAGE) {
                        assert!(bytes[hole.clone()].iter().all(|&byte| byte == Byte::Hole));
                        bytes[hole.clone()].fill(Byte::Free(None));
                        heap.take(hole.start, hole.len());
                        heap.add(hole, true);
                    }
                }),
                3 | 4 if !live.is_empty() => {
                    let range = live.swap_remove(len % live.len());
                    let stamp = Stamp { timeline, number };
                    bytes[range.clone()].fill(Byte::Free(Some(stamp)));
                    heap.free(Block { address: range.start, len: range.len(), stamps: stamp.into() });
                    None
                }
                5 => {
                    finished = number.saturating_sub(len as u64).max(finished);
                    heap.forget_finished(|stamp| stamp.number <= finished);
                    for byte in &mut bytes {
                        if matches!(byte, Byte::Free(Some(stamp)) if stamp.number <= finished) {
                            *byte = Byte::Free(None);
                        }
                    }
                    None
                }
                _ => {
                    for range in heap.take_idle(len, Some(PAGE)) {
                        prop_assert!(range.start % PAGE == 0 && range.end % PAGE == 0);
                        prop_assert!(bytes[range.clone()].iter().all(|&byte| byte == Byte::Free(None)));
                        bytes[range.clone()].fill(Byte::Hole);
                        heap.add(range, false);
                    }
                    None
                }
            };
            if let Some(start) = address {
                let block = heap.take(start, len);
                prop_assert_eq!(start / REGION, (start + len - 1) / REGION);
                prop_assert!(action == 1 || block.stamps.iter().all(|stamp| stamp.timeline == timeline));
                for byte in &mut bytes[start..start + len] {
                    let Byte::Free(stamp) = *byte else { panic!("handed out {byte:?}") };
                    let kept = |s: Stamp| block.stamps.iter().any(|k| k.timeline == s.timeline && k.number >= s.number);
                    prop_assert!(stamp.is_none_or(kept));
                    *byte = Byte::Live;
                }
                live.push(start..start + len);
            }
            let busy = bytes.iter().filter(|byte| matches!(byte, Byte::Free(Some(_))));
            prop_assert_eq!(heap.busy_bytes(), busy.count());
        }

        live.into_iter().for_each(|range| heap.add(range, true));
        heap.forget_finished(|_| true);
        heap.take_idle(usize::MAX, Some(PAGE)).into_iter().for_each(|range| heap.add(range, false));
        let left: Vec<_> = heap.by_size.into_iter().collect();
        prop_assert_eq!(left, [(Class::Hole, REGION, 0), (Class::Hole, REGION, REGION)]);
    }
}

#[test]
fn only_the_lowest_fit_ignores_how_far_a_timeline_has_come() {
    type Fit = fn(&Heap, usize) -> Option<usize>;
    let addresses = |fit: Fit, wait_at: u64| {
        let (mut heap, mut rng) = (Heap::default(), fastrand::Rng::with_seed(1));
        let (mut live, mut addresses) = (Vec::new(), Vec::new());
        heap.add_region(0..1 << 20, true);
        for number in 1..40 {
            if number == wait_at {
                heap.forget_finished(|_| true);
            }
            let len = rng.usize(1..100);
            let address = fit(&heap, len).unwrap();
            addresses.push(address);
            live.push(Block {
                stamps: Stamp { timeline: 0, number }.into(),
                ..heap.take(address, len)
            });
            if live.len() > 3 {
                heap.free(live.remove(rng.usize(..3)));
            }
        }
        addresses
    };
    let is_steady = |fit: Fit| (1..40).all(|wait_at| addresses(fit, wait_at) == addresses(fit, 0));
    assert!(is_steady(|heap, len| heap.lowest_fit(len, 0)));
    assert!(!is_steady(|heap, len| heap.best_fit(len, Some(0))));
}
