//! Places the temporaries again once all edges are known. The largest go first, each at the lowest offset that is
//! free for it.

/// Comparing every pair is worth it up to this many temporaries.
pub(super) const MOST: usize = 1024;

/// An offset for each of `sizes`, so that two overlap only if `may_share` allows, and the total.
pub(super) fn pack(
    sizes: &[usize],
    may_share: impl Fn(usize, usize) -> bool,
) -> (Vec<usize>, usize) {
    let mut by_size: Vec<usize> = (0..sizes.len()).collect();
    by_size.sort_by_key(|&item| std::cmp::Reverse(sizes[item]));
    let (mut offsets, mut total) = (vec![0; sizes.len()], 0);
    // In the order of their offsets.
    let mut placed: Vec<usize> = Vec::new();
    for item in by_size {
        let mut offset = 0;
        for &other in placed.iter().filter(|&&other| !may_share(item, other)) {
            if offset + sizes[item] <= offsets[other] {
                break;
            }
            offset = offset.max(offsets[other] + sizes[other]);
        }
        offsets[item] = offset;
        placed.insert(placed.partition_point(|&other| offsets[other] <= offset), item);
        total = total.max(offset + sizes[item]);
    }
    (offsets, total)
}
