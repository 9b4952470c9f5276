# Python and its packages come from the active environment: run `make setup` and
# `source .venv/bin/activate` first. See docs/install.md.

licenses(["notice"])

py_library(
    name = "tff_adaptive",
    srcs = glob(["tff_adaptive/**/*.py"]),
    data = [
        "tff_adaptive/__init__.pyi",
        "tff_adaptive/data/sample.npz",
        "tff_adaptive/py.typed",
    ] + glob([
        "tff_adaptive/data/sample_hospitals/*",
        "tff_adaptive/runtime/native/c/*",
    ]),
    imports = ["."],
    visibility = ["//visibility:public"],
)

# One for each command: //:train, //:evaluate and so on.
[
    py_binary(
        name = script[len("bin/"):-len(".py")],
        srcs = [script],
        legacy_create_init = False,
        deps = [":tff_adaptive"],
    )
    for script in glob(["bin/*.py"])
]

# One for each folder of tests: //:optimizers_test, //:privacy_test and so on.
[
    py_test(
        name = folder + "_test",
        size = "large",
        srcs = ["scripts/bazel_pytest.py"],
        args = ["tests/" + folder],
        data = glob(
            [
                "bin/*.py",
                "docs/*.md",
                "examples/**",
                "pyproject.toml",
                "requirements/*",
                "scripts/*",
                "tests/conftest.py",
                "tests/%s/**" % folder,
            ],
            exclude = ["**/__pycache__/**"],
        ),
        legacy_create_init = False,
        main = "scripts/bazel_pytest.py",
        deps = [":tff_adaptive"],
    )
    for folder in {path.split("/")[1]: None for path in glob(["tests/*/test_*.py"])}
]
