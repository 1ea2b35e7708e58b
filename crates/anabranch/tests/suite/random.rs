//! Random fills.

use anabranch::{Result, Stream};

use crate::common::{cpu, device, fails, read};

/// Block `index` of Philox4x32-10, as Salmon, Moraes, Dror and Shaw define it.
fn philox(key: u64, index: u64) -> [u32; 4] {
    let halves = |wide: u64| (wide as u32, (wide >> 32) as u32);
    let ((k0, k1), (c0, c1)) = (halves(key), halves(index));
    (0..10u32).fold([c0, c1, 0, 0], |[a, b, c, d], round| {
        let (low_a, high_a) = halves(0xD251_1F53 * u64::from(a));
        let (low_c, high_c) = halves(0xCD9E_8D57 * u64::from(c));
        let k0 = k0.wrapping_add(round.wrapping_mul(0x9E37_79B9));
        let k1 = k1.wrapping_add(round.wrapping_mul(0xBB67_AE85));
        [high_c ^ b ^ k0, low_c, high_a ^ d ^ k1, low_a]
    })
}

#[test]
fn uniform_fills_are_philox_bit_for_bit() -> Result<()> {
    assert_eq!(philox(0, 0), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
    let device = device();
    let streams = [device.new_stream()?, device.new_stream()?];
    for key in [0, 0x0123_4567_89ab_cdef] {
        let (mut rng, mut block) = (streams[0].rng(key)?, 0);
        for (s, len) in streams.iter().cycle().zip([4, 1, 0, 7, 100_003, 2]) {
            let mut x = s.zeros::<f32>(len + 1)?;
            s.uniform(&mut rng, &mut x.slice_mut(1..)?)?;
            let bits = (block..).flat_map(|index| philox(key, index)).take(len);
            let wanted = Vec::from_iter(bits.map(|bits| ((bits >> 8) + 1) as f32 / 16_777_216.0));
            assert!(read(s, &x)[1..] == wanted, "{len} from block {block} of key {key}");
            block += len.div_ceil(4) as u64;
        }
    }
    Ok(())
}

#[test]
fn normal_fills_have_the_right_moments_on_every_device() -> Result<()> {
    let draw = |s: Stream| -> Result<Vec<f32>> {
        let (mut rng, mut x) = (s.rng(3)?, s.alloc(200_001)?);
        fails(s.normal(&mut rng, &mut x, 0.0, -1.0), "deviation -1");
        s.normal(&mut rng, &mut x, 5.0, 2.0)?;
        Ok(read(&s, &x))
    };
    let x = draw(device().streams().compute())?;
    let standard = Vec::from_iter(x.iter().map(|&x| (f64::from(x) - 5.0) / 2.0));
    let mean = |of: &dyn Fn(&[f64]) -> f64| standard.windows(2).map(of).sum::<f64>() / 200_000.0;
    // Each bound is about five standard errors.
    for (power, wanted, bound) in
        [(1, 0.0, 0.012), (2, 1.0, 0.016), (3, 0.0, 0.045), (4, 3.0, 0.11)]
    {
        assert!((mean(&|z| z[0].powi(power)) - wanted).abs() < bound, "moment {power}");
    }
    assert!(mean(&|z| z[0] * z[1]).abs() < 0.012);

    assert!(draw(cpu().streams().compute())?.iter().zip(x).all(|(a, b)| (a - b).abs() < 1e-3));
    Ok(())
}
