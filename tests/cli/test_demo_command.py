import subprocess
import sys


def test_the_demo_finds_what_was_planted_and_gives_verdicts(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "gridcep", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Tampering: 3 found" in done.stdout
    assert "VoltageDip: 7 found" in done.stdout
    assert "Placement" in done.stdout
    assert done.stdout.count("✓ met") == 3
