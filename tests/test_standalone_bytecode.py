"""The writes that are found in a function's bytecode, which differs between versions of Python."""

import pytest

from modflow.editing.standalone.bytecode import Bytecode


def bytecode(body):
    space = {}
    exec(f"def forward(self, x, key):\n    {body}\n    return x + 1 + key + 2", space)
    return Bytecode(space["forward"].__code__)


CHANGE_THE_TABLE = [
    "self.table[key] = self.other",
    "self.table[key] += self.other",
    "self.table[1 if x else key or 2] = self.other",
    "self.table[x:key] = self.other",
    "self.table[key][0] = self.other",
    "self.table.gain = self.other",
    "self.table.gain *= self.other",
    "del self.table[key]",
    "x, self.table[key] = self.other",
    "self.table.append(self.other)",
    "alias = self.table; alias[key] = self.other",
    "for each in self.table: each[key] = self.other",
    "[each.append(self.other) for each in self.table]",
    "for _, each in self.table.items(): each[key] = self.other",
    "self.table[self.other] = 1",
    "alias = self.table.get(key); alias[key] = self.other",
    "alias = self.table; alias += [self.other]",
    "(self.table if x else self.spare)[key] = self.other",
    "alias = self.table if x else key; alias[key] = self.other",
    "put(1, self.table); len(self.other)",
    "self.put(place=self.table); x = self.other",
    "setattr(self.table, str(key), self.other)",
]


@pytest.mark.parametrize("body", CHANGE_THE_TABLE)
def test_the_changed_object_is_told_from_the_value(body):
    changed = bytecode(body).changed(methods=["append"], functions=["put"])
    assert changed & {"table", "other"} == {"table"}


@pytest.mark.parametrize(
    ("body", "is_read"),
    [
        ("LOG.append(x)", False),
        ("LOG[key] = x", False),
        ("x = LOG.add(1)", True),
        ("LOG[key] += x", True),
        ("LOG.append(LOG[-1])", True),
        ("x[LOG] = 1", True),
    ],
)
def test_filling_an_object_is_not_reading_it(body, is_read):
    assert ("LOG" in bytecode(body).read) == is_read


def test_own_attributes_are_told_from_those_of_other_objects():
    code = bytecode("self.a = self.b.c; self.b.d = x.e; self.f += 1")
    assert (code.assigned, code.assigned_elsewhere) == ({"a", "d", "f"}, {"d"})
    assert code.own_names >= {"b"}
    assert code.own_names.isdisjoint({"c", "e"})
