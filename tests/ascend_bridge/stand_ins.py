"""Empty CANN libraries, which let MindSpore's Ascend plugin load so that its compiler can be asked.

They compute nothing. Huawei does not support this, so they are for tests only.
"""

import functools
import re
import subprocess

from tests.ascend_bridge.environment import PACKAGE

# The plugin calls this while it loads, and reads the result as an empty std::map.
STATUS_FACTORY = "_ZN2ge13StatusFactory8InstanceEv"
EMPTY_MAP = f"""
struct {{ void *compare, *colour, *parent, *first, *last, *size; }} static map =
    {{.first = &map.colour, .last = &map.colour}};
void *{STATUS_FACTORY}(void) {{ return &map; }}
"""
# What a chip calls itself, by our name for it. MindSpore chooses its back end by this.
CHIP_NAMES = {"ascend910": "Ascend910ProB", "ascend910b": "Ascend910B3"}
CHIP_NAME = """
char *getenv(const char *);
const char *aclrtGetSocName(void) { return getenv("STAND_IN_CHIP"); }
"""


def variables(tmp_path_factory, hardware):
    """The environment in which MindSpore finds a chip of that kind."""
    return {"LD_LIBRARY_PATH": _built(tmp_path_factory.getbasetemp()), "STAND_IN_CHIP": CHIP_NAMES[hardware]}


@functools.cache
def _built(folder):
    return build(PACKAGE, folder / "stand_ins")


def build(mindspore_package, folder):
    """Returns the folder for LD_LIBRARY_PATH."""
    libraries = folder / "cann" / "lib64"  # MindSpore looks for these two names
    libraries.mkdir(parents=True)
    plugin = mindspore_package / "lib/plugin/libmindspore_ascend.so.2"
    environment = {"LD_LIBRARY_PATH": str(mindspore_package / "lib"), "PATH": "/usr/bin:/bin"}
    linked = subprocess.run(["ldd", "-r", plugin], env=environment, capture_output=True, text=True)
    report = linked.stdout + linked.stderr
    wanted = set(re.findall(r"undefined symbol: (?!_?Py)(\w+)", report)) - {STATUS_FACTORY, "aclrtGetSocName"}
    source = folder / "stand_in.c"
    empty = "\n".join(f"long {name}(void) {{ return 0; }}" for name in sorted(wanted))
    source.write_text(EMPTY_MAP + CHIP_NAME + empty)
    subprocess.run(["gcc", "-c", "-fPIC", source, "-o", folder / "stand_in.o"], check=True)
    for name in set(re.findall(r"(\S+) => not found", report)):
        subprocess.run(["gcc", "-shared", folder / "stand_in.o", "-o", libraries / name], check=True)
    return libraries
