"""The check finds a cycle however it is spelled, and none where there is none."""

import pytest
from cycles import main


@pytest.fixture
def check(tmp_path, capsys):
    """Checks a crate in which `a` imports `b`, and `b` is the given source."""

    def check(source):
        files = {
            "lib.rs": "mod a; mod b; pub use a::Passed;",
            "a/mod.rs": "mod inner; use crate::b::Thing; pub struct Passed;",
            "a/inner.rs": "use super::Passed;",
            "b.rs": source,
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return main([str(tmp_path)]), capsys.readouterr().out

    return check


@pytest.mark.parametrize(
    "source",
    [
        "use crate::a;",
        "use crate::{a::{self as other}};",
        "use super::a::inner::*;",
        "use crate::Passed;",
        "fn f<'x>(_: &'x u8) { let _ = '\"'; crate::a::g::<u8>(); }",
        "mod deep { use super::super::a::Passed; }",
        "#[cfg(test)] mod tests { fn f() {} } use crate::a;",
    ],
)
def test_a_cycle_is_found_and_named(check, source):
    status, said = check(source)
    assert status == 1 and "a -> b" in said


@pytest.mark.parametrize(
    "source",
    [
        "// use crate::a;",
        'const TEXT: &str = r#"" crate::a::Passed "#;',
        "#[cfg(test)] mod tests { use crate::a; }",
        "use other::a; fn f() { a::g() }",
    ],
)
def test_what_is_no_import_makes_no_cycle(check, source):
    assert check(source) == (0, "")


def test_a_cycle_inside_a_module_is_found(check):
    status, said = check("mod x { use super::y; } mod y { use crate::b::x; }")
    assert status == 1 and "b::x -> b::y" in said
