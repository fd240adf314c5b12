from securefed.reports.notes import group_notes


def test_notes_of_one_kind_become_one_line_whatever_the_names():
    notes = [
        "a: filled 1,200 gaps with the reading before (1,000 in 'x', 200 in 'y (z)')",
        "a: left out 'site', which holds no numbers",
        'b: 2: filled 3 gaps with the reading before (3 in "it\'s")',
        'b: 2: test data: left out "owner\'s name", which holds no numbers',
        "c: 5 of 8 assets are still running",
        "c: left 3 gaps empty, as they come before an asset's first reading (3 in 'x')",
        "a: left 1 gaps empty, as they come before an asset's first reading (1 in 'y')",
    ]
    groups = group_notes(notes, {"a", "b", "b: 2", "c"})
    assert [[notes.index(note) for note in group.notes] for group in groups] == [[0, 2], [1, 3], [4], [5, 6]]
    assert groups[1].line == "a: left out 'site', which holds no numbers (and 1 more like it)"
    assert groups[2].line == notes[4]
