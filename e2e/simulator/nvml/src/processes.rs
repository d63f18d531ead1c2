//! The list of processes that hold memory on a card.

use simulator_cards::ffi::Out;
use simulator_cards::pid_namespace;

use crate::device::Device;
use crate::error::{Error, Result};
use crate::session::machine;

#[repr(C)]
#[derive(Clone, Copy)]
struct RowV1 {
    pid: u32,
    used: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Row {
    base: RowV1,
    mig_instances: [u32; 2],
}

fn list<T: Copy>(device: Device, count: Out<u32>, out: Out<T>, row: fn(RowV1) -> T) -> Result {
    let (card, machine, namespace) = (device.card()?, machine()?, pid_namespace());
    let settings = &machine.settings;
    let rows: Vec<T> = machine
        .processes()
        .filter(|process| settings.lists_host_pids() || process.pid_namespace == namespace)
        .filter(|process| card.hosts(process))
        .map(|process| {
            row(RowV1 {
                pid: if settings.lists_host_pids() { process.host_pid } else { process.pid },
                used: if settings.reports_usage() { card.listed_for(&process) } else { u64::MAX },
            })
        })
        .collect();
    let room = count.get()? as usize;
    count.set(rows.len() as u32)?;
    if rows.len() > room {
        return Err(Error::InsufficientSize);
    }
    Ok(out.set_items(0, &rows)?)
}

fn outside_mig(base: RowV1) -> Row {
    Row { base, mig_instances: [u32::MAX; 2] }
}

entries! {
    nvmlDeviceGetComputeRunningProcesses(device: Device, count: Out<u32>, out: Out<RowV1>) {
        list(device, count, out, |row| row)
    }
    nvmlDeviceGetComputeRunningProcesses_v2(device: Device, count: Out<u32>, out: Out<Row>) {
        list(device, count, out, outside_mig)
    }
    nvmlDeviceGetComputeRunningProcesses_v3(device: Device, count: Out<u32>, out: Out<Row>) {
        list(device, count, out, outside_mig)
    }
}
