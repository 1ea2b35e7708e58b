//! Detects truncated JPEG files, which the decoder would finish in grey without a word.

const END_OF_IMAGE: u8 = 0xd9;

/// Whether the file's markers lead to an end-of-image marker.
///
/// The last two bytes cannot tell, as cameras append data to the image. Nor can a search, as a
/// thumbnail has an end marker of its own.
pub fn is_whole(mut bytes: &[u8]) -> bool {
    loop {
        bytes = match bytes {
            [] => return false,
            [0xff, END_OF_IMAGE, ..] => return true,
            // These markers start a segment, whose length includes its own two bytes.
            [0xff, 0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => {
                let length = usize::from(u16::from_be_bytes([*high, *low]));
                bytes.get(2 + length..).unwrap_or_default()
            }
            [_, rest @ ..] => rest,
        };
    }
}
