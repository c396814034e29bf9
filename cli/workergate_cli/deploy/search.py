"""These rules check and complete the search by which Vast chooses machines."""

import difflib
import re

from workergate.errors import SetupError

_TERM = re.compile(
    r"""(\w+)(?: ?([<>!=]=|[<>=]) ?| ((?:not ?)?in) )(\[[^\]]+\]|"[^"]+"|[\w.*?-]+)(?: |$)"""
)
# A field that Vast does not know may be ignored, and a mistyped price limit would cost money.
_FIELDS = """
    bw_nvlink cluster_id compute_cap cpu_arch cpu_cores cpu_cores_effective cpu_ghz cpu_ram
    cuda_max_good cuda_vers datacenter direct_port_count disk_bw disk_space display_active dlperf
    dlperf_per_dphtotal dlperf_usd dph dph_total driver_version duration external flops_per_dphtotal
    flops_usd geolocation gpu_arch gpu_display_active gpu_frac gpu_max_power gpu_max_temp gpu_mem_bw
    gpu_name gpu_ram gpu_total_ram has_avx host_id id inet_down inet_down_cost inet_up inet_up_cost
    machine_id min_bid mobo_name num_gpus pci_gen pcie_bw reliability rentable rented static_ip
    storage_cost total_flops ubuntu_version verification verified vms_enabled
""".split()  # noqa: SIM905 - a list would take a line for each


def search_of(gpus: str, disk_gb: int) -> str:
    text = " ".join(gpus.split())
    if not text or _TERM.sub("", text):
        raise SetupError(
            "gpus is not in Vast's search syntax; write terms such as "
            "`gpu_ram>=24 gpu_name=RTX_4090`, with _ for a space in a value"
        )
    terms = [
        (name.lower(), f"{sign or f' {word} '}{value}")
        for name, sign, word, value in _TERM.findall(text)
    ]
    for name, _ in terms:
        if name not in _FIELDS:
            (closest,) = difflib.get_close_matches(name, _FIELDS, n=1, cutoff=0)
            raise SetupError(f"gpus names {name}, which Vast cannot search by; is it {closest}?")
    usual = {"disk_space": f">={disk_gb}", "verified": "=true", "rentable": "=true"}
    terms += [term for term in (usual | {"rented": "=false"}).items() if term[0] not in dict(terms)]
    return " ".join(map("".join, terms))
