//! Copying to host memory that is too large for the processor's caches.

/// Like `copy_from_slice`, but does not first read `to` into the cache, which halves the time.
#[cfg(target_arch = "x86_64")]
pub(super) fn copy(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    let (head, body, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(to);
    let (from_head, rest) = from.split_at(head.len());
    let (from_body, from_tail) = rest.as_chunks::<16>();
    head.copy_from_slice(from_head);
    tail.copy_from_slice(from_tail);
    // SAFETY: every x86-64 has SSE2, each store is to an aligned `&mut`, and the fence comes before
    // any other use of that memory.
    unsafe {
        for (to, &from) in body.iter_mut().zip(from_body) {
            _mm_stream_si128(to, bytemuck::cast(from));
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn copy(to: &mut [u8], from: &[u8]) {
    to.copy_from_slice(from);
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_length_is_copied_at_any_alignment() {
        let from: Vec<u8> = (1..=100).collect();
        for (start, len) in (0..32).flat_map(|start| (0..70).map(move |len| (start, len))) {
            let (mut to, mut expected) = ([0; 128], [0; 128]);
            super::copy(&mut to[start..start + len], &from[3..3 + len]);
            expected[start..start + len].copy_from_slice(&from[3..3 + len]);
            assert_eq!(to, expected);
        }
    }
}
