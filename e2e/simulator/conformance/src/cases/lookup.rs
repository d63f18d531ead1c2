//! `cuGetProcAddress`.

use std::ffi::CString;

use crate::call::*;

cases! {
    Together: lookup_chooses_by_version_and_stream, lookup_says_why_it_found_nothing;
}

const PER_THREAD: u64 = 2;

/// A symbol is chosen for its own name at this version, and not at the one before.
const FIRST_VERSIONS: &[(&str, i32)] = &[
    ("cuMemAlloc", 2000),
    ("cuMemAlloc_v2", 3020),
    ("cuMemFree_v2", 3020),
    ("cuMemGetInfo_v2", 3020),
    ("cuMemAllocPitch_v2", 3020),
    ("cuMemAllocManaged", 6000),
    ("cuMemCreate", 10020),
    ("cuDeviceTotalMem_v2", 3020),
    ("cuDeviceGetUuid_v2", 11040),
    ("cuCtxCreate_v2", 3020),
    ("cuCtxCreate_v3", 11040),
    ("cuCtxCreate_v4", 12050),
    ("cuCtxDestroy_v2", 4000),
    ("cuCtxGetDevice_v2", 13000),
    ("cuCtxSynchronize_v2", 13000),
    ("cuCtxRecordEvent", 12050),
    ("cuDevicePrimaryCtxRelease_v2", 11000),
    ("cuDevicePrimaryCtxReset_v2", 11000),
    ("cuGreenCtxCreate", 12040),
    ("cuArray3DCreate_v2", 3020),
    ("cuIpcOpenMemHandle", 4010),
    ("cuIpcOpenMemHandle_v2", 11000),
    ("cuMemAllocAsync", 11020),
    ("cuMemAllocAsync_ptsz", 11020),
    ("cuMemFreeAsync_ptsz", 11020),
    ("cuMemAllocFromPoolAsync_ptsz", 11020),
    ("cuMemcpyHtoD_v2_ptds", 7000),
    ("cuLaunchKernel", 4000),
    ("cuLaunchKernel_ptsz", 7000),
    ("cuStreamSynchronize_ptsz", 7000),
    ("cuStreamBeginCapture_v2", 10010),
    ("cuStreamBeginCapture_v2_ptsz", 10010),
    ("cuGraphInstantiate", 10000),
    ("cuGraphInstantiate_v2", 11000),
    ("cuGraphInstantiateWithParams_ptsz", 12000),
    ("cuGraphLaunch_ptsz", 10000),
    ("cuGraphAddNode_v2", 12030),
    ("cuCheckpointProcessLock", 12080),
    ("cuGetProcAddress", 11030),
    ("cuGetProcAddress_v2", 12000),
];

fn lookup_chooses_by_version_and_stream() {
    for &(exported, since) in FIRST_VERSIONS {
        let name = CString::new(exported.split('_').next().unwrap_or_default()).expect("a plain name");
        let flags = if exported.contains("_pt") { PER_THREAD } else { 0 };
        let chosen = [since - 10, since].map(|version| {
            get!(cuGetProcAddress_v2(name.as_c_str(); out, version, flags, 0))
                == symbol(exported).addr() as u64
        });
        same!((exported, chosen), (exported, [false, true]));
    }
    same!(
        get!(cuGetProcAddress(c"cuMemAlloc"; out, 13000, PER_THREAD)),
        symbol("cuMemAlloc_v2").addr() as u64
    );
}

fn lookup_says_why_it_found_nothing() {
    for (name, version, why) in
        [(c"cuNothing", 13000, 1), (c"cuMemAlloc_v2", 13000, 1), (c"cuMemCreate", 10000, 2)]
    {
        let (mut address, mut status) = (1u64, 0u32);
        ok!(cuGetProcAddress_v2(name, &mut address, version, 0, &mut status));
        same!((name, address, status), (name, 0, why));
    }
    fails!(cuGetProcAddress(c"cuNothing", &mut 0u64, 12000, 0), NOT_FOUND);
    let newer = get!(cuDriverGetVersion(out)) + 10;
    fails!(cuGetProcAddress_v2(c"cuMemAlloc", &mut 0u64, newer, 0, 0), INVALID_VALUE);
}
