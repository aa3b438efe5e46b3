"""`vkinfer check` and the probe on first use, on a sound driver and on faulty ones."""

import re
import shutil
from contextlib import closing
from dataclasses import replace

import pytest

from tests.engine.models import DATA
from tests.faults import findings as findings
from tests.faults import inject as inject
from tests.faults import intercept as intercept
from vkinfer.engine.settings import LoadSettings
from vkinfer.errors import VkinferError, VkinferWarning
from vkinfer.files.gguf import read_gguf
from vkinfer.gpu import cache
from vkinfer.gpu.api import vk
from vkinfer.gpu.capabilities import SWITCHES, capabilities, configured_capabilities
from vkinfer.gpu.description import Kind
from vkinfer.gpu.device import find_device
from vkinfer.gpu.findings import Findings, recall, remember
from vkinfer.gpu.physical import physical_devices
from vkinfer.gpu.program import Program
from vkinfer.gpu.quirks import QUIRKS
from vkinfer.loading import load_model
from vkinfer.measure.check import diagnosis, full, measure
from vkinfer.measure.check.diagnosis import REMEDIES, mildest
from vkinfer.measure.check.first_use import open_probed
from vkinfer.measure.check.probes import PROBES
from vkinfer.ops.formats import FORMATS, KV_FORMATS
from vkinfer.progress import silent

pytestmark = pytest.mark.usefixtures("findings")


def needs(switch):
    if capabilities(find_device(None), [switch]) == capabilities(find_device(None)):
        pytest.skip(f"the device has no {switch}")


def probed_capabilities(wanted):
    with closing(open_probed(wanted)) as device:
        return device.capabilities


def verdicts(out):
    rows = [re.split(r"  +", line) for line in out.split("\n\n")[0].splitlines()[1:]]
    return {(row[0], row[1]): row[-1] for row in rows}


@pytest.fixture
def few_cases(monkeypatch):
    """The probes and one real kernel, because each fault makes every kernel compile again."""
    monkeypatch.setattr(full, "CASES", (*PROBES, *(case for case in full.CASES if case.name == "RMS")))


@pytest.fixture
def measurements(monkeypatch):
    calls = []
    monkeypatch.setattr(diagnosis, "measure", lambda *arguments: calls.append(arguments) or measure.measure(*arguments))
    return calls


@pytest.mark.slow
def test_a_sound_device_passes_every_case(vkinfer):
    outcome = vkinfer("check")
    table = verdicts(outcome.out)
    assert (outcome.code, outcome.err, set(table.values())) == (0, "", {"ok"})
    assert {family for family, _ in table} == {case.family for case in full.CASES}
    assert all(("embedding", name) in table for name in FORMATS)
    assert all(("attention", f"{name}, {phase}") in table for name in KV_FORMATS for phase in ("decode", "prefill"))
    assert find_device(None).name in outcome.out and f"{len(table)} ok, 0 mended, 0 wrong" in outcome.out


@pytest.mark.usefixtures("few_cases")
@pytest.mark.parametrize(
    ("fault", "switch", "case", "remedy"),
    [
        ("half shuffle", "fp16", "f16 shuffles", "VKINFER_QUIRKS=amd-windows-f16-shuffle"),
        ("shuffle", "subgroups", "reductions", "VKINFER_DISABLE=subgroups"),
        ("matrix", "coopmat", "cooperative matrices", "VKINFER_DISABLE=coopmat"),
    ],
)
def test_the_mildest_remedy_is_kept_until_the_next_check(vkinfer, inject, fault, switch, case, remedy):
    needs("subgroups")
    needs(switch)
    inject(fault)
    outcome = vkinfer("check")
    assert outcome.code == 0 and re.search(f"^remedies +{remedy}$", outcome.out, re.MULTILINE)
    assert (verdicts(outcome.out)["probe", case], verdicts(outcome.out)["norm", "RMS"]) == ("mended", "ok")
    assert remedy in vkinfer("devices").out

    inject(None)
    assert set(verdicts(vkinfer("check").out).values()) == {"ok"}
    assert "remedies" not in vkinfer("devices").out


@pytest.mark.usefixtures("few_cases")
@pytest.mark.parametrize("finder", ["check", "the first load"])
def test_a_probe_that_nothing_mends_stops_every_model_until_a_clean_check(vkinfer, hello, inject, monkeypatch, finder):
    monkeypatch.setenv("VKINFER_DISABLE", ",".join(SWITCHES))  # less to try
    inject("sum")
    if finder == "check":
        outcome = vkinfer("check")
        assert outcome.code == 1 and "No switch mends" in outcome.err
        wrong = {case for case, verdict in verdicts(outcome.out).items() if verdict != "ok"}
        assert wrong == {("probe", "reductions"), ("norm", "RMS")}
    vkinfer("run", hello, "-p", "Hi").assert_refused("wrong results", "reductions")

    inject(None)
    monkeypatch.delenv("VKINFER_DISABLE")
    vkinfer("run", hello, "-p", "Hi").assert_refused("wrong results", "reductions")
    assert re.search("wrong +probe: reductions", vkinfer("devices").out)
    assert re.search("can be run +no.*wrong results", vkinfer("info", hello).out)

    assert vkinfer("check").code == 0
    assert vkinfer("run", hello, "-p", "Hi", "--temp", 0).out.strip() == "Hello there"
    assert "wrong" not in vkinfer("devices").out


@pytest.fixture
def fail(monkeypatch):
    """Call it with a part of a case's name. `check` then finds those cases wrong and all others right, at once."""

    def run_together(device, harness, expectations, progress, part):
        return {
            case: measure.Result(
                "f32", bool(re.search(part, f"{case.family}: {case.name}")), 0.5, measure._kernels(expectation)
            )
            for case, expectation in expectations.items()
        }

    monkeypatch.setattr(diagnosis, "REMEDIES", ())
    return lambda part: monkeypatch.setattr(measure, "_run_together", lambda *given: run_together(*given, part))


@pytest.mark.parametrize(
    ("wrong", "refused", "spared"),
    [
        ("delta net", [DATA / "qwen35.gguf"], [DATA / "llama.gguf"]),
        ("experts", [DATA / "mixtral.gguf"], [DATA / "llama.gguf"]),
        ("LayerNorm", [DATA / "gpt2.gguf"], [DATA / "llama.gguf"]),
        ("embedding: F16|rotation: of embeddings", [DATA / "llama.gguf"], ["hello"]),
        ("attention: q4_0", ["hello", "--kv-type", "q4_0"], ["hello", "--kv-type", "q8_0"]),
        ("deep decode|beside prompts|sparse attention: decode", ["hello", "--ctx", 4096], ["hello", "--ctx", 64]),
        ("attention: .*decode", ["hello"], None),
        ("mat-vec: Q4_K", None, ["hello"]),
        ("mat-vec: Q[46]_K", ["hello"], [DATA / "llama.gguf"]),  # mat-vec has passed with F16, but not tried F32
        ("512 tokens", ["hello"], None),
    ],
)
def test_only_the_models_that_need_a_wrong_kernel_are_refused(vkinfer, hello, fail, wrong, refused, spared):
    refused, spared = ([hello if word == "hello" else word for word in words or ()] for words in (refused, spared))
    fail(wrong)
    assert vkinfer("check").code == 1
    if refused:
        vkinfer("run", *refused, "--raw", "-p", "a", "-n", 2).assert_refused("wrong results")
        assert re.search("can be run +no.*wrong results", vkinfer("info", *refused).out)
    if spared:
        assert re.search("can be run +yes", vkinfer("info", *spared).out)


def test_steps_of_several_rows_are_examined_too(vkinfer, hello, fail):
    fail("delta net")
    vkinfer("check")
    with load_model(read_gguf(hello), LoadSettings(parallel=2, speculate=True), find_device(None).index) as model:
        assert "".join(piece.text for piece in model.generate("Hi")) == "Hello there"


def test_a_model_runs_beside_a_wrong_kernel_that_it_lacks_whatever_the_switches(vkinfer, hello, fail, monkeypatch):
    fail("delta net")
    vkinfer("check")
    assert vkinfer("run", hello, "-p", "Hi", "--temp", 0).out.strip() == "Hello there"
    monkeypatch.setenv("VKINFER_QUIRKS", "intel-dg1-overlap")
    vkinfer("run", DATA / "qwen35.gguf", "--raw", "-p", "a").assert_refused("wrong results", "delta net")
    assert vkinfer("run", hello, "-p", "Hi", "--temp", 0).out.strip() == "Hello there"


def test_a_read_only_cache_neither_loses_a_fault_nor_keeps_one(vkinfer, hello, fail, findings, monkeypatch):
    def read_only(path, data, write=cache._write):  # permissions wouldn't stop a test that runs as root
        return path.parent != findings and write(path, data)

    fail("sampling")
    vkinfer("check")
    monkeypatch.setattr(cache, "_write", read_only)
    fail("no case")
    assert vkinfer("check").code == 0 and vkinfer("run", hello, "-p", "Hi").code == 0
    shutil.rmtree(findings)
    fail("sampling")
    vkinfer("check")
    vkinfer("run", hello, "-p", "Hi").assert_refused("wrong results", "sampling")


def test_a_device_that_is_lost_during_the_probe_is_not_condemned(vkinfer, hello, intercept):
    intercept["vkQueueSubmit"] = lambda *_: vk.VK_ERROR_DEVICE_LOST
    vkinfer("run", hello, "-p", "Hi").assert_refused("GPU was lost")
    intercept.clear()
    assert vkinfer("run", hello, "-p", "Hi", "--temp", 0).out.strip() == "Hello there"


def test_the_findings_of_version_0_1_are_read():
    device = find_device(None)
    key = f"{device.uuid.hex()} {device.name} {device.driver_name} {device.driver_version}"
    cache.write("findings", key, b'{"remedies": ["subgroups"], "probed": ["Capabilities()"]}')
    assert recall(device) == Findings(["subgroups"], ["Capabilities()"], {})


@pytest.mark.usefixtures("few_cases")
def test_a_kernel_that_the_driver_refuses_is_a_fault_of_its_case_alone(vkinfer, monkeypatch):
    def run_once(device, stages, run=measure.run_once):
        if stages[0].name == "norm" and device.capabilities.overlapping_submissions:
            raise VkinferError("The GPU was lost.")
        run(device, stages)

    monkeypatch.setattr(measure, "run_once", run_once)
    outcome = vkinfer("check")
    assert [case for case, verdict in verdicts(outcome.out).items() if verdict != "ok"] == [("norm", "RMS")]
    assert "The GPU was lost." in outcome.out and recall(find_device(None)).remedies == ["intel-dg1-overlap"]


@pytest.mark.usefixtures("few_cases")
def test_a_case_that_hangs_is_named(vkinfer, intercept, monkeypatch):
    def run_once(device, stages, run=measure.run_once):
        if stages[0].name == "norm":
            intercept["vkWaitSemaphores"] = lambda *_: vk.VK_TIMEOUT
        run(device, stages)

    monkeypatch.setattr(measure, "run_once", run_once)
    vkinfer("check").assert_refused("hangs on 'norm: RMS'")


@pytest.mark.usefixtures("few_cases")
def test_a_remedy_that_a_switch_hides_outlives_a_check(vkinfer, monkeypatch):
    remember(find_device(None), Findings(["subgroups"]))
    monkeypatch.setenv("VKINFER_DISABLE", "subgroups")
    assert vkinfer("check").code == 0
    assert recall(find_device(None)).remedies == ["subgroups"]


def test_the_first_load_mends_a_shuffle_and_later_ones_measure_nothing(vkinfer, hello, inject, measurements):
    needs("subgroups")
    inject("shuffle")
    first = vkinfer("run", hello, "-p", "Hi", "--temp", 0)
    assert first.out.strip() == "Hello there" and "VKINFER_DISABLE=subgroups" in first.err
    measurements.clear()
    second = vkinfer("run", hello, "-p", "Hi", "--temp", 0)
    assert second.out == first.out and "subgroups" not in second.err and measurements == []


@pytest.mark.parametrize("axis", range(3))
def test_a_driver_that_ignores_where_a_slice_begins_gets_whole_stages(findings, monkeypatch, axis):
    def record(program, commands, command, record=Program._record_command):
        first = tuple(start * (at != axis) for at, start in enumerate(getattr(command, "first", ())))
        record(program, commands, replace(command, first=first) if first else command)

    monkeypatch.setattr(Program, "_record_command", record)
    with pytest.warns(VkinferWarning, match="VKINFER_DISABLE=slices would"):
        assert not probed_capabilities(None).slices


def test_a_driver_that_flushes_subnormal_scales_is_mended_on_first_use(inject):
    inject("flush")
    device, cases = find_device(None), [case for case in full.CASES if "subnormal scales" in case.name]

    def verdicts_under(capabilities):
        return [result.right for result in measure.measure(device, capabilities, cases, silent).values()]

    assert verdicts_under(capabilities(device)) == [False, False]
    with pytest.warns(VkinferWarning, match="VKINFER_QUIRKS=flushed-f16-subnormals would"):
        assert verdicts_under(probed_capabilities(None)) == [True, True]


@pytest.mark.parametrize("factor", [1, 2, 0.5], ids=["kept", "smaller", "larger"])
def test_a_subgroup_size_that_cannot_be_pinned_is_used_if_the_promise_is_kept(monkeypatch, recwarn, factor):
    needs("subgroups")
    device = find_device(None)
    if device.kind != Kind.CPU:
        pytest.skip("a GPU's driver might not survive a size that it doesn't have")
    promised = int(factor * device.subgroup_range[0])
    unpinned = replace(device, subgroup_range=(4, 32), can_pin_subgroup_size=False, unpinned_subgroup_size=promised)
    monkeypatch.setattr(physical_devices()[device.index], "description", replace(unpinned, matrix_shapes=()))
    assert (probed_capabilities(None).subgroup_size, len(recwarn)) == ((promised, 0) if factor == 1 else (1, 1))


def test_a_probe_under_a_switch_does_not_vouch_for_the_device_without_it(inject, monkeypatch):
    needs("subgroups")
    inject("shuffle")
    monkeypatch.setenv("VKINFER_DISABLE", "subgroups")
    probed_capabilities(None)
    monkeypatch.delenv("VKINFER_DISABLE")
    with pytest.warns(VkinferWarning, match="f32 shuffles"):
        assert probed_capabilities(None).subgroup_size == 1


@pytest.mark.usefixtures("few_cases")
def test_findings_that_are_corrupt_or_unwritable_are_found_again(vkinfer, inject, findings, monkeypatch):
    needs("subgroups")
    inject("shuffle")
    vkinfer("check")
    (entry,) = findings.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    with pytest.warns(VkinferWarning):
        assert probed_capabilities(None).subgroup_size == 1

    entry.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_write", lambda path, data: False)
        assert "not remembered" in vkinfer("check").err
    entry.mkdir()
    with pytest.warns(VkinferWarning):
        assert probed_capabilities(None).subgroup_size == 1
    assert "subgroups" in vkinfer("devices").out


def test_findings_belong_to_one_device_and_driver():
    device = find_device(None)
    remember(device, Findings(["subgroups"]))
    assert configured_capabilities(device) == capabilities(device, ["subgroups"])
    for other in (replace(device, driver_version=device.driver_version + 1), replace(device, uuid=b"other")):
        assert configured_capabilities(other) == capabilities(other)


@pytest.mark.parametrize(
    ("cases", "expected"),
    [
        ([[{"coopmat"}, {"turing-coopmat-attention"}, {"subgroups"}]], ["turing-coopmat-attention"]),
        ([[{"coopmat", "int-dot"}]], ["int-dot", "coopmat"]),
        ([[{"bf16"}, {"coopmat"}], [{"coopmat"}]], ["coopmat"]),
        ([[], [{"int-dot"}]], ["int-dot"]),
        ([[]], []),
    ],
)
def test_the_search_keeps_no_spare_remedy(cases, expected):
    """Each case lists the sets of remedies that mend it."""
    assert mildest(lambda applied: sum(not any(cure <= set(applied) for cure in case) for case in cases)) == expected


def test_the_remedies_can_do_all_that_switches_and_quirks_can():
    def effects(names):
        switches = {name.replace("-", "_") for name in names if name in SWITCHES}
        return switches | {field for quirk in QUIRKS if quirk.name in names for field in quirk.disables}

    assert effects(REMEDIES) == effects([*SWITCHES, *(quirk.name for quirk in QUIRKS)])
