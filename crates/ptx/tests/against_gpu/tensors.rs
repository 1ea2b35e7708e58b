//! The instructions of tensor cores, in each of their shapes and types.

use crate::Case;
use crate::inputs::Fill;

fn bits(of: &str) -> usize {
    if of.starts_with('e') {
        8
    } else {
        of.trim_start_matches(char::is_alphabetic).parse().unwrap()
    }
}

/// A vector of registers for so many words, from the one with this number on. Pairs are in `%d` for `f64`.
fn vector(file: &str, first: usize, words: usize, of: &str) -> String {
    let names: Vec<_> = match of {
        "f64" => (first / 2..(first + words) / 2)
            .map(|n| format!("%d{}", n + if file == "o" { 16 } else { 0 }))
            .collect(),
        _ => (first..first + words).map(|n| format!("%{file}{n}")).collect(),
    };
    format!("{{{}}}", names.join(", "))
}

/// One case whose sums are exact, and for floats another with any numbers. `matrix` says which of A, B and C, or the
/// metadata, a word of the block belongs to.
fn both(
    name: &str,
    body: &str,
    [a, b, c, d]: [&'static str; 4],
    matrix: fn(usize) -> usize,
) -> Vec<Case> {
    let case = |suffix: &str, fill: fn(&'static str) -> Fill| {
        let fills = [fill(a), fill(b), fill(c), Fill::Metadata(a == "tf32")];
        Case::of_warp(&format!("{name}{suffix}"), body, 2, |at| fills[matrix(at)])
    };
    // Hopper's tensor cores keep fewer bits of a sum of fp8 products.
    let most = if d == "f16" || bits(a) == 8 { 4e-3 } else { 1e-5 };
    let inexact = matches!(d, "f16" | "f32")
        .then(|| Case { tolerance: Some((Fill::Real(d), most)), ..case(", inexact", Fill::Real) });
    [case("", if d == "f64" { Fill::Real } else { Fill::Whole })]
        .into_iter()
        .chain(inexact)
        .collect()
}

fn mma(
    prefix: &str,
    [m, n, k]: [usize; 3],
    layouts: &str,
    types @ [a, b, c, d]: [&'static str; 4],
    suffix: &str,
) -> Vec<Case> {
    let (is_sparse, products) = (prefix.contains(".sp"), if k == 4 && a == "f16" { 4 } else { 1 });
    let words = |elements: usize, of: &str| products * elements * bits(of) / 1024;
    let name = format!("{prefix}.sync.aligned.m{m}n{n}k{k}.{layouts}.{d}.{a}.{b}.{c}{suffix}");
    let operands = [
        vector("o", 0, words(m * n, d), d),
        vector("a", 0, words(m * k, a) >> u8::from(is_sparse), a),
        vector("a", 8, words(k * n, b), b),
        vector("a", 16, words(m * n, c), c),
    ];
    let selectors = if is_sparse {
        (4 / (k * bits(a) / 256 * if bits(a) <= 8 { 2 } else { 1 })).min(4)
    } else {
        1
    };
    let one = |selector: usize| {
        let sparse = if is_sparse { format!(", %a24, {selector}") } else { String::new() };
        let mut body = format!("{name} {}{sparse};", operands.join(", "));
        if d == "f64" {
            let joins: String = (0..12)
                .map(|n| format!("mov.b64 %d{n}, {{%a{}, %a{}}};", 2 * n, 2 * n + 1))
                .collect();
            body = joins + &body + "mov.b64 {%o0, %o1}, %d16; mov.b64 {%o2, %o3}, %d17;";
        }
        both(&format!("{name}{}", sparse.replace(", %a24,", "")), &body, types, |at| at % 32 / 8)
    };
    [0, selectors - 1][..selectors.min(2)].iter().flat_map(|&selector| one(selector)).collect()
}

/// Loads A, B and C from three parts of `x`, with strides, and stores D.
fn wmma(
    [m, n, k]: [usize; 3],
    [first, second, sums]: [&str; 3],
    types @ [a, b, c, d]: [&'static str; 4],
    modifiers: [&str; 2],
) -> Vec<Case> {
    let shape = format!("m{m}n{n}k{k}");
    let fragment = |file, start, elements: usize, of, is_input| {
        vector(
            file,
            start,
            if is_input && of == "f16" { 8 } else { elements * bits(of) / 1024 },
            of,
        )
    };
    let [left, right, addend] = [
        fragment("r", 0, m * k, a, true),
        fragment("r", 8, k * n, b, true),
        fragment("r", 16, m * n, c, false),
    ];
    let result = fragment("r", 24, m * n, d, false);
    let named = if a == "f16" { format!("{d}.{c}") } else { format!("{d}.{a}.{b}.{c}") };
    let name = format!(
        "wmma.mma{}.sync.aligned.{first}.{second}.{shape}.{named}{}",
        modifiers[0], modifiers[1]
    );
    let stride = |layout: &str, [rows, columns]: [usize; 2], of: &str| {
        (if layout == "row" { columns } else { rows }).max(128 / bits(of))
    };
    let body = format!(
        "wmma.load.a.sync.aligned.{first}.{shape}.global.{a} {left}, [%x], {};
        wmma.load.b.sync.aligned.{second}.{shape}.{b} {right}, [%x+1024], {};
        wmma.load.c.sync.aligned.{sums}.{shape}.{c} {addend}, [%x+2048];
        {name} {result}, {left}, {right}, {addend};
        wmma.store.d.sync.aligned.{sums}.{shape}.global.{d} [%y], {result}, {};",
        stride(first, [m, k], a),
        stride(second, [k, n], b),
        2 * stride(sums, [m, n], d),
    );
    both(&format!("{name}, sums in {sums}"), &body, types, |at| (at / 256).min(2))
}

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    let halves = [["f16"; 4], ["f16", "f16", "f32", "f32"]];
    let integers = |x: &'static str, y: &'static str| {
        [[x, x], [x, y], [y, x]].map(|[a, b]| [a, b, "s32", "s32"])
    };
    for layouts in ["row.col", "row.row", "col.col", "col.row"] {
        for types in [halves[0], halves[1], ["f16", "f16", "f16", "f32"]] {
            cases.extend(mma("mma", [8, 8, 4], layouts, types, ""));
        }
    }
    let mut products = vec![([8, 8, 4], ["f64"; 4], "", false)];
    for (types, k) in [
        (halves[0], 8),
        (halves[1], 8),
        (["bf16", "bf16", "f32", "f32"], 8),
        (["tf32", "tf32", "f32", "f32"], 4),
    ] {
        products.extend(
            [(k, false), (2 * k, false), (2 * k, true), (4 * k, true)]
                .map(|(k, is_sparse)| ([16, 8, k], types, "", is_sparse)),
        );
    }
    for types in [
        ["e4m3", "e4m3", "f32", "f32"],
        ["e5m2", "e4m3", "f32", "f32"],
        ["e4m3", "e5m2", "f16", "f16"],
    ] {
        products.extend([16, 32].map(|k| ([16, 8, k], types, "", false)));
    }
    products.push(([16, 8, 64], ["e4m3", "e5m2", "f32", "f32"], "", true));
    for (k, types) in [(16, integers("s8", "u8")), (32, integers("u4", "s4"))] {
        for types in types {
            let shapes = [
                ([8, 8, k], false),
                ([16, 8, k], false),
                ([16, 8, 2 * k], false),
                ([16, 8, 2 * k], true),
                ([16, 8, 4 * k], true),
            ];
            products.extend(shapes.map(|(shape, is_sparse)| (shape, types, "", is_sparse)));
        }
    }
    for logic in [".xor.popc", ".and.popc"] {
        products.extend(
            [[8, 8, 128], [16, 8, 128], [16, 8, 256]]
                .map(|shape| (shape, ["b1", "b1", "s32", "s32"], logic, false)),
        );
    }
    for (shape, types, suffix, is_sparse) in products {
        cases.extend(mma(
            if is_sparse { "mma.sp::ordered_metadata" } else { "mma" },
            shape,
            "row.col",
            types,
            suffix,
        ));
    }
    let saturating = "shr.s32 %a16, %a16, 31; xor.b32 %a16, %a16, 0x7fffff00;
        mma.sync.aligned.m8n8k16.row.col.satfinite.s32.s8.s8.s32 {%o0, %o1}, {%a0}, {%a8}, {%a16, %a16};
        mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%o2, %o3}, {%a0}, {%a8}, {%a16, %a16};";
    cases.push(Case::of_warp("mma past the range of s32", saturating, 2, |_| Fill::Bits));

    let (usual, other) = (["row", "col", "row"], ["col", "row", "col"]);
    for shape in [[16, 16, 16], [32, 8, 16], [8, 32, 16]] {
        let mixed = [
            ["f16", "f16", "f16", "f32"],
            ["bf16", "bf16", "f32", "f32"],
            ["s8", "s8", "s32", "s32"],
            ["u8", "u8", "s32", "s32"],
        ];
        for (types, layouts) in
            halves.into_iter().chain(mixed).flat_map(|types| [(types, usual), (types, other)])
        {
            cases.extend(wmma(shape, layouts, types, [""; 2]));
        }
    }
    for layouts in [usual, other] {
        cases.extend(wmma([16, 16, 8], layouts, ["tf32", "tf32", "f32", "f32"], [""; 2]));
        cases.extend(wmma([8, 8, 4], layouts, ["f64"; 4], [""; 2]));
    }
    for (of, k, modifiers) in [
        ("s4", 32, ["", ""]),
        ("u4", 32, ["", ".satfinite"]),
        ("b1", 128, [".xor.popc", ""]),
        ("b1", 128, [".and.popc", ""]),
    ] {
        cases.extend(wmma([8, 8, k], usual, [of, of, "s32", "s32"], modifiers));
    }
    // Programs index the fragments of sums, although their layout is not promised.
    let sums =
        format!("wmma.load.c.sync.aligned.row.m16n16k16.f32 {}, [%x], 24;", vector("o", 0, 8, ""));
    cases.push(Case::of_warp("the layout of wmma's sums", &sums, 1, |_| Fill::Bits));

    let rows = "mov.u32 %r9, tile; mad.lo.u32 %r0, %t, 32, %r9; st.shared.v4.b32 [%r0+16], {%a0, %a1, %a2, %a3};
        mul.lo.u32 %r1, %t, 11; rem.u32 %r1, %r1, 32; mad.lo.u32 %r1, %r1, 32, %r9; bar.warp.sync -1;";
    for (count, form) in [1, 2, 4].into_iter().flat_map(|count| [(count, ""), (count, ".trans")]) {
        let name = format!("matrix.sync.aligned.m8n8.x{count}{form}.shared.b16");
        let load = format!("{rows} ld{name} {}, [%r1+16];", vector("o", 0, count, ""));
        let store = format!(
            "{rows} st{name} [%r1+16], {}; bar.warp.sync -1; ld.shared.v4.b32 {{%o0, %o1, %o2, %o3}}, [%r0+16];",
            vector("a", 8, count, "")
        );
        cases.extend(
            [("ld", load), ("st", store)].map(|(verb, body)| {
                Case::of_warp(&format!("{verb}{name}"), &body, 1, |_| Fill::Bits)
            }),
        );
    }
    cases.push(Case::of_warp(
        "movmatrix",
        "movmatrix.sync.aligned.m8n8.trans.b16 %o0, %a0;",
        1,
        |_| Fill::Bits,
    ));
    cases
}
