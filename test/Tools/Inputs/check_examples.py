"""Parses and verifies each fenced MLIR example of the op definitions and the manual."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = re.compile(r"^ *```mlir\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def main() -> None:
    root = Path(sys.argv[1])
    paths = [*root.glob("include/**/*.td"), *root.glob("docs/**/*.md"), root / "README.md"]
    failures = []
    for path in sorted(paths):
        text = path.read_text(encoding="utf-8")
        for match in EXAMPLE.finditer(text):
            # Padding gives diagnostics the line numbers of the file.
            source = "\n" * text.count("\n", 0, match.start(1)) + match[1]
            result = subprocess.run(
                ["moe-opt"], input=source, capture_output=True, text=True, check=False
            )
            if result.returncode != 0:
                failures.append(f"{path}:\n{result.stderr}")
            print(path.relative_to(root))
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
