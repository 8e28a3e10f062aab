import asyncio
import sys
import threading
import time
from types import SimpleNamespace

import msgspec
import pytest

from tests.servers.canned_server import canned
from treeplay.errors import InputError
from treeplay.replay import diagnostics
from treeplay.servers import gpus as package
from treeplay.servers.gpus import open_gpus
from treeplay.servers.gpus.source import throttle_causes
from treeplay.servers.redaction.secrets import Secrets
from treeplay.store.diagnostics import GPUS, GpuReading, GpuSample

DCGM = """\
# HELP DCGM_FI_DEV_SM_CLOCK SM clock frequency (in MHz).
DCGM_FI_DEV_SM_CLOCK{gpu="0",UUID="GPU-aa",GPU_I_PROFILE="3g.40gb",GPU_I_ID="1",pod="a"} 1980
DCGM_FI_DEV_SM_CLOCK{gpu="0",UUID="GPU-aa",GPU_I_PROFILE="3g.40gb",GPU_I_ID="2",pod="b"} 1980
DCGM_FI_DEV_SM_CLOCK{gpu="1",UUID="GPU-bb"} 1755
DCGM_FI_DEV_MEM_CLOCK{gpu="0",UUID="GPU-aa"} 2619
DCGM_FI_DEV_GPU_TEMP{gpu="0",UUID="GPU-aa"} 61
DCGM_FI_DEV_GPU_TEMP{gpu="1",UUID="GPU-bb"} 2147483634
DCGM_FI_DEV_POWER_USAGE{gpu="0",UUID="GPU-aa",GPU_I_ID="1"} 650.500000
DCGM_FI_DEV_POWER_USAGE{gpu="0",UUID="GPU-aa",GPU_I_ID="2"} 650.500000
DCGM_FI_DEV_POWER_USAGE{gpu="1",UUID="GPU-bb"} 140737488355330.000000
DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{gpu="0",UUID="GPU-aa"} 9000000500
DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{gpu="1",UUID="GPU-bb"} 9223372036854775794
DCGM_FI_DEV_CLOCKS_EVENT_REASONS{gpu="0",UUID="GPU-aa"} 4
DCGM_FI_DEV_POWER_VIOLATION{gpu="0",UUID="GPU-aa"} 7000
"""
AMD = """\
gpu_clock{clock_index="0",clock_type="system",gpu_id="0",gpu_partition_id="0"} 2100
gpu_clock{clock_index="1",clock_type="system",gpu_id="0",gpu_partition_id="0"} 2000
gpu_clock{clock_index="2",clock_type="system",gpu_id="0",gpu_partition_id="0"} 65535
gpu_clock{clock_index="8",clock_type="memory",gpu_id="0",gpu_partition_id="0"} 1300
gpu_clock{clock_index="9",clock_type="video",gpu_id="0",gpu_partition_id="0"} 29
gpu_package_power{gpu_id="0",gpu_partition_id="0"} 700
gpu_package_power{gpu_id="1",gpu_partition_id="1"} 0
gpu_average_package_power{gpu_id="0",gpu_partition_id="0"} 0
gpu_junction_temperature{gpu_id="0",gpu_partition_id="0"} 80
gpu_energy_consumed{gpu_id="0",gpu_partition_id="0"} 2.5e+12
gpu_violation_current_accumulated_counter{gpu_id="0",gpu_partition_id="0"} 1000
gpu_violation_ppt_residency_accumulated{gpu_id="0",gpu_partition_id="0"} 0
"""


class NVMLError(Exception):
    pass


def fail(*_):
    raise NVMLError("Driver Not Loaded")


@pytest.fixture
def nvml(monkeypatch):
    module = SimpleNamespace(
        NVMLError=NVMLError,
        NVML_CLOCK_SM=1,
        NVML_CLOCK_MEM=2,
        NVML_TEMPERATURE_GPU=0,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda index: [b"GPU-aa", "GPU-bb"][index],
        nvmlDeviceGetClockInfo=lambda _, clock: {1: 1980, 2: 2619}[clock],
        nvmlDeviceGetPowerUsage=lambda _: 650_500,
        nvmlDeviceGetTemperature=fail,
        nvmlDeviceGetTotalEnergyConsumption=lambda _: 9_000_500,
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda _: 0x21,
    )
    monkeypatch.setitem(sys.modules, "pynvml", module)
    return module


def sample_of(sources, ids=(), pages=None):
    """Return one sample. URL in a source stands for an exporter that serves `pages` in turn."""

    async def read():
        async with canned({"/metrics": pages or DCGM}) as exporter:
            named = [s.replace("URL", exporter.url.removeprefix("http://")) for s in sources]
            async with open_gpus(named, ids, Secrets(), None) as gpus:
                return await gpus.sample(0)

    return asyncio.run(read())


def values(sample):
    return [msgspec.structs.replace(reading, t_ns=0) for reading in sample.gpus.values()]


@pytest.mark.parametrize("source", ["URL", "http://URL/", "http://URL/metrics"])
def test_dcgm_gives_each_gpu_once_and_no_blank_value(source):
    assert values(sample_of([source, "URL"])) == [
        GpuReading("dcgm", 0, 1980, 2619, 650.5, 61, 9e6 + 0.5, ["power cap"], {"power cap": 7000}),
        GpuReading("dcgm", 0, 1755),
    ]


def test_one_amd_exporter_under_two_addresses_is_refused():
    page = AMD.replace('gpu_id="0"', 'gpu_id="0",gpu_uuid="aa"')

    async def read():
        async with (
            canned({"/metrics": page}) as one,
            canned({"/metrics": page}) as two,
            open_gpus([one.url, two.url], (), Secrets(), None),
        ):
            pass

    with pytest.raises(InputError, match="report the same GPU"):
        asyncio.run(read())


def test_the_series_of_dcgm_exporter_4_9_are_converted_from_their_base_units():
    series = {
        "SM_CLOCK_HERTZ": "1.98e+09",
        "MEMORY_CLOCK_HERTZ": "2619000000",
        "BOARD_POWER_WATTS": "650.5",
        "GPU_TEMP_CELSIUS": "61",
        "GPU_ENERGY_JOULES_TOTAL": "9000000.5",
        "GPU_POWER_THROTTLE_SECONDS_TOTAL": "8.25",
        "GPU_THERMAL_THROTTLE_SECONDS_TOTAL": "0",
    }
    page = "".join(f'DCGM_FI_DEV_{name}{{gpu="0"}} {value}\n' for name, value in series.items())
    ticks = {"power cap": 8_250_000_000, "thermal": 0}
    assert values(sample_of(["URL"], pages=page)) == [
        GpuReading("dcgm", 0, 1980, 2619, 650.5, 61, 9e6 + 0.5, None, ticks)
    ]


@pytest.mark.parametrize("page", [AMD, "".join(f"amd_{line}" for line in AMD.splitlines(True))])
def test_amd_gives_the_mean_of_the_dies_and_no_further_partition(page):
    assert values(sample_of(["URL"], pages=page)) == [
        GpuReading("amd", 0, 2050, 1300, 700, 80, 2.5e6, None, {"power cap": 0}, 1000)
    ]


def test_nvml_leaves_out_what_a_gpu_does_not_support(nvml):
    expected = GpuReading("nvml", 0, 1980, 2619, 650.5, None, 9000.5, ["thermal"])
    assert values(sample_of(["nvml"])) == [expected, expected]


@pytest.mark.parametrize(
    ("bits", "causes"),
    [(0x103, []), (0x48, ["thermal"]), (0xC, ["power cap", "hardware slowdown"])],
)
def test_idleness_and_set_clocks_are_no_throttling(bits, causes):
    assert throttle_causes(bits) == causes


@pytest.mark.parametrize("source", ["URL", "nvml"])
@pytest.mark.parametrize("wanted", ["1", "GPU-bb", "BB"])
def test_ids_pick_by_index_or_uuid(nvml, source, wanted):
    assert list(sample_of([source], [wanted]).gpus) == ["GPU-bb"]


@pytest.mark.parametrize(
    ("sources", "ids", "pages", "message"),
    [
        (["URL"], ["7"], None, "--gpu-ids 7 matches no GPU; give a UUID, or one of 0, 1"),
        (["URL"], [], "up 1\n", "--gpu-metrics .* no known series of a GPU; give the URL"),
        (["me:hunter22@URL?key=swordfish"], [], 401, r"metrics http://[\d.:]+: HTTP 401; give"),
        (["ftp://me:hunter22@URL"], [], None, "--gpu-metrics: a URL could not be read"),
        (["nvml", "URL"], [], None, "report the same GPU"),
    ],
)
def test_a_bad_source_is_refused_at_the_start(nvml, sources, ids, pages, message):
    with pytest.raises(InputError, match=message) as refusal:
        sample_of(sources, ids, pages)
    assert "hunter22" not in str(refusal.value) and "swordfish" not in str(refusal.value)


def test_nvml_needs_a_driver_and_its_package(nvml, monkeypatch):
    nvml.nvmlInit = fail
    with pytest.raises(InputError, match="--gpu-metrics nvml: Driver Not Loaded; run treeplay"):
        sample_of(["nvml"])
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(InputError, match=r"pip install 'treeplay\[nvml\]'"):
        sample_of(["nvml"])


def test_a_failure_names_each_gpu_and_no_secret():
    sample = sample_of(["me:hunter22@URL?key=swordfish"], pages=[AMD, 503])
    ((name, problem),) = sample.failed.items()
    assert problem == f"{name.removesuffix(' GPU 0')}: HTTP 503"
    assert "hunter22" not in name and "swordfish" not in name


def test_a_reading_is_stamped_when_it_is_taken(nvml):
    nvml.nvmlDeviceGetPowerUsage = lambda _: time.sleep(0.05) or 1000
    first, second = sample_of(["nvml"]).gpus.values()
    assert 0 <= first.t_ns <= second.t_ns - 50_000_000


def test_a_call_that_hangs_is_given_up(nvml, monkeypatch):
    monkeypatch.setattr(package, "_TIMEOUT_S", 0.02)
    released = threading.Event()

    async def read():
        async with open_gpus(["nvml"], ["0"], Secrets(), None) as gpus:
            nvml.nvmlDeviceGetPowerUsage = lambda _: released.wait(5)
            return [(await gpus.sample(0)).failed["GPU-aa"] for _ in range(2)]

    problems = asyncio.run(read())
    released.set()
    assert problems == ["nvml: no answer in 0.02 s", "nvml: an earlier call has not returned"]


def watch(sources, folder, seconds=0):
    async def run():
        async with (
            open_gpus(sources, [], Secrets(), None) as gpus,
            diagnostics.watch_gpus(gpus, folder, time.monotonic_ns),
        ):
            await asyncio.sleep(seconds)
            return time.monotonic_ns()

    return asyncio.run(run())


def test_the_watch_samples_before_during_and_after(nvml, tmp_path, monkeypatch):
    monkeypatch.setattr(diagnostics, "_GPU_INTERVAL_S", 0.01)
    left_ns = watch(["nvml"], tmp_path, 0.3)
    lines = (tmp_path / GPUS).read_bytes().splitlines()
    times = [msgspec.json.decode(line, type=GpuSample).t_ns for line in lines]
    assert len(times) > 2 and times[0] < left_ns - 300_000_000 and times[-1] > left_ns


def test_no_sources_leave_no_file(tmp_path):
    watch([], tmp_path)
    assert not (tmp_path / GPUS).exists()


def test_a_full_disk_does_not_break_the_run(nvml, tmp_path):
    (tmp_path / GPUS).symlink_to("/dev/full")
    assert watch(["nvml"], tmp_path)
