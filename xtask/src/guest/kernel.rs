//! Debian's kernels: downloaded, unpacked and cached, never installed.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use xshell::{Shell, cmd};

/// What a guest can load, with whatever these depend on.
const MODULES: &[&str] = &[
    "8021q",
    "9p",
    "9pnet_virtio",
    "crc32_generic",
    "dummy",
    "ib_umad",
    "ib_uverbs",
    "mlx4_en",
    "mlx4_ib",
    "overlay",
    "rdma_rxe",
    "rdma_ucm",
    "vfio-pci",
    "vfio_iommu_type1",
    "virtio_console",
    "virtio_pci",
];

/// A kernel series that Debian ships.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Kernel {
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
}

impl Kernel {
    pub(crate) fn series(self) -> &'static str {
        match self {
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
        }
    }

    /// A directory that holds `vmlinux` and `root/lib/modules`. The first call fetches them.
    pub(super) fn directory(self) -> Result<PathBuf> {
        let cache = crate::cache_directory()?;
        let mut modules = DefaultHasher::new();
        MODULES.hash(&mut modules);
        let directory = cache.join(format!("linux-{}-{:016x}", self.series(), modules.finish()));

        let sh = Shell::new()?;
        sh.create_dir(&cache)?;
        let lock = File::create(directory.with_added_extension("lock"))?;
        lock.lock()?;
        if !directory.exists() {
            let work = directory.with_added_extension("partial");
            sh.remove_path(&work)?;
            sh.change_dir(sh.create_dir(&work)?);
            let release = self.download(&sh)?;
            extract_image(&sh, &release)?;
            extract_modules(&sh, &release)?;
            fs::rename(work.join("kept"), &directory)?;
            sh.remove_path(&work)?;
        }
        Ok(directory)
    }

    /// Unpacks the newest package of the series into `package`, and returns the kernel's release.
    fn download(self, sh: &Shell) -> Result<String> {
        // Package lists of our own need no root and are never stale.
        let lists = sh.create_dir("lists")?;
        let options = &[
            format!("-oDir::State::lists={}", lists.display()),
            format!("-oDir::Cache={}", sh.current_dir().display()),
        ];
        let series = self.series();
        eprintln!("Downloading Debian's Linux {series}, once");
        let update = cmd!(sh, "apt-get -qq {options...} update").ignore_status().read_stderr()?;

        let packages =
            cmd!(sh, "apt-cache {options...} depends linux-image-amd64 linux-image-{series}-amd64")
                .ignore_status()
                .read()?;
        let release = packages
            .split_whitespace()
            .filter_map(|word| word.strip_prefix("linux-image-"))
            .find(|release| release.starts_with(&format!("{series}.")))
            .with_context(|| format!("apt's sources offer no Linux {series}\n{update}"))?;

        cmd!(sh, "apt-get -qq {options...} download linux-image-{release}").read_stderr()?;
        let files = sh.read_dir(".")?;
        let archive = files.iter().find(|file| file.extension().is_some_and(|e| e == "deb"));
        let archive = archive.context("apt-get downloaded no package")?;
        cmd!(sh, "dpkg-deb --extract {archive} package").quiet().run()?;
        Ok(release.to_owned())
    }
}

/// Takes the ELF image out of the bzImage, which would spend seconds of each boot unpacking it.
fn extract_image(sh: &Shell, release: &str) -> Result<()> {
    let image = sh.read_binary_file(format!("package/boot/vmlinuz-{release}"))?;
    let payload = payload(&image).context("the kernel is not a bzImage")?;
    // zstd reads xz too.
    sh.create_dir("kept")?;
    cmd!(sh, "zstd --quiet --decompress -o kept/vmlinux").stdin(payload).quiet().run()?;
    Ok(())
}

/// The compressed kernel, found as Linux's Documentation/arch/x86/boot.rst describes.
fn payload(image: &[u8]) -> Option<&[u8]> {
    const SETUP_SECTS: usize = 0x1f1;
    const PAYLOAD_OFFSET: usize = 0x248;
    const PAYLOAD_LENGTH: usize = 0x24c;
    let word = |at| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let start = (usize::from(*image.get(SETUP_SECTS)?) + 1) * 512 + word(PAYLOAD_OFFSET)?;
    let payload = image.get(start..start + word(PAYLOAD_LENGTH)?)?;
    // The kernel's build appends the unpacked size.
    Some(payload.split_last_chunk::<4>()?.0)
}

/// Keeps [`MODULES`] and their dependencies, decompressed and indexed.
fn extract_modules(sh: &Shell, release: &str) -> Result<()> {
    // Debian 13 moved the modules under /usr.
    let base = if sh.path_exists("package/lib") { "package" } else { "package/usr" };
    let base = &sh.current_dir().join(base);
    cmd!(sh, "/sbin/depmod --basedir {base} {release}").quiet().run()?;
    let plan = cmd!(sh, "/sbin/modprobe --config /dev/null --dirname {base}")
        .args(["--set-version", release, "--show-depends", "--all"])
        .args(MODULES)
        .read()?;

    let kept = &sh.create_dir(format!("kept/root/lib/modules/{release}"))?;
    for module in plan.lines().filter_map(|line| line.strip_prefix("insmod ")) {
        sh.copy_file(module.trim_end(), kept)?;
    }
    for module in sh.read_dir(kept)?.iter().filter(|m| m.extension().is_some_and(|e| e == "xz")) {
        cmd!(sh, "zstd --quiet --decompress --rm {module}").quiet().run()?;
    }
    let original = base.join("lib/modules").join(release);
    for index in ["modules.order", "modules.builtin", "modules.builtin.modinfo"] {
        sh.copy_file(original.join(index), kept)?;
    }
    cmd!(sh, "/sbin/depmod --basedir kept/root {release}").quiet().run()?;
    Ok(())
}
