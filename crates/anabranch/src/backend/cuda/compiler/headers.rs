//! The headers that a kernel's source can include: NVIDIA's, and our stand-ins for those of C and C++.

use std::path::{Path, PathBuf};

pub const PRELUDE_OPTION: &str = "--pre-include=anabranch_prelude.cuh";

/// NVRTC or the prelude declares all that device code takes from these.
const EMPTY: &str = "assert.h float.h inttypes.h limits.h math.h stdbool.h stddef.h stdint.h stdio.h \
    stdlib.h string.h cassert cfloat cinttypes climits cmath cstddef cstdint cstdio cstdlib cstring \
    initializer_list cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h";
/// These are libcu++'s, under the names of the standard.
const FORWARDED: &str = "array limits tuple type_traits utility";

/// The name and text of each of our headers.
pub fn ours() -> Vec<(String, String)> {
    let forward = |name| {
        format!("#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}\n")
    };
    let stand_ins = (EMPTY.split(' ').map(|name| (name, String::new())))
        .chain(FORWARDED.split(' ').map(|name| (name, forward(name))))
        .chain([("algorithm", include_str!("algorithm.cuh").into())]);
    (stand_ins.map(|(name, text)| (name.into(), hidden_header(name) + &text)))
        .chain([("anabranch_prelude.cuh".into(), include_str!("prelude.cuh").into())])
        .collect()
}

/// Includes the header of libcu++ that the stand-in called `name` hides.
///
/// In early releases of CUDA 12, libcu++ includes its own headers by bare names such as "climits",
/// and NVRTC looks for a name among ours before it looks beside the including file.
fn hidden_header(name: &str) -> String {
    let path = format!("<cuda/std/detail/libcxx/include/{name}>");
    format!("#if defined(__cuda_std__) && __has_include({path})\n#include {path}\n#endif\n")
}

/// The folders of NVIDIA's headers, for the NVRTC at `library`.
///
/// Toolkits and CUDA 13's wheels have them beside the library's folder. conda has them beside the
/// target of a link, CUDA 12's wheels in three other packages, and Debian two levels up.
pub fn folders(library: &Path) -> Vec<PathBuf> {
    let beside = ["../include", "../include/cccl"];
    let packages =
        ["../../cuda_runtime/include", "../../cuda_nvcc/include", "../../cuda_cccl/include"];
    let mut folders = Vec::new();
    for file in [Some(library.to_owned()), library.canonicalize().ok()].into_iter().flatten() {
        let parent = file.parent().unwrap_or(&file);
        let above = ["../../include", "../../include/cccl"].into_iter();
        let above = above.filter(|_| parent.join("../../include/cuda_fp16.h").is_file());
        // CUDA 13's wheels may share their folder with those of 12, whose headers do not mix with theirs.
        let packages = packages
            .into_iter()
            .filter(|_| parent.ends_with("cuda_nvrtc/lib") || parent.ends_with("cuda_nvrtc/bin"));
        let paths = beside.into_iter().chain(packages).chain(above);
        for folder in paths.filter_map(|path| parent.join(path).canonicalize().ok()) {
            if !folders.contains(&folder) {
                folders.push(folder);
            }
        }
    }
    folders
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn create(root: &Path, files: &[&str]) {
        for file in files.iter().map(|file| root.join(file)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
    }

    #[test]
    fn wheels_of_two_versions_keep_their_own_headers() {
        let root = tempfile::tempdir().unwrap();
        let root = &root.path().canonicalize().unwrap();
        let libraries = ["cu13/lib/libnvrtc.so", "cuda_nvrtc/lib/libnvrtc.so"];
        create(root, &libraries);
        create(root, &["cu13/include/cuda_fp16.h", "cuda_cccl/include/nv/target"]);
        let found = libraries.map(|library| folders(&root.join(library)));
        assert_eq!(found, [[root.join("cu13/include")], [root.join("cuda_cccl/include")]]);
    }

    #[test]
    fn headers_are_found_wherever_a_packager_puts_them() {
        let layouts: [(&str, &[&str]); 4] = [
            (
                "cuda/lib64/libnvrtc.so",
                &["cuda/include/cuda_fp16.h", "cuda/include/cccl/nv/target"],
            ),
            (
                "usr/lib/x86_64-linux-gnu/libnvrtc.so",
                &["usr/include/cuda_fp16.h", "usr/include/crt/mma.h"],
            ),
            (
                "nvidia/cuda_nvrtc/lib/libnvrtc.so",
                &[
                    "nvidia/cuda_runtime/include/cuda_fp16.h",
                    "nvidia/cuda_nvcc/include/crt/mma.h",
                    "nvidia/cuda_cccl/include/nv/target",
                ],
            ),
            (
                "env/targets/x86_64-linux/lib/libnvrtc.so",
                &["env/targets/x86_64-linux/include/cuda_fp16.h"],
            ),
        ];
        for (library, headers) in layouts {
            let root = tempfile::tempdir().unwrap();
            let root = &root.path().canonicalize().unwrap();
            create(root, &[headers, &[library, "env/lib/other.so"]].concat());
            let paths = [root.join(library), root.join("env/lib/libnvrtc.so")];
            #[cfg(unix)]
            std::os::unix::fs::symlink(&paths[0], &paths[1]).unwrap();
            for path in paths.into_iter().take(if cfg!(unix) { 2 } else { 1 }) {
                let found = folders(&path);
                for header in headers {
                    let is_in = |folder: &PathBuf| {
                        ["cuda_fp16.h", "crt/mma.h", "nv/target"]
                            .iter()
                            .any(|name| folder.join(name) == root.join(header))
                    };
                    assert!(found.iter().any(is_in), "{header} is not in {found:?}");
                }
            }
        }
    }
}
