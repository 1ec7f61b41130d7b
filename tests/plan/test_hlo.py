from diloco_cli.plan.hlo import read_schedule

TEXT = """
%scatter (p: bf16[8,4]) -> bf16[2,4] {
  ROOT %r = bf16[2,4]{1,0} reduce-scatter(%p), dimensions={0}, to_apply=%add
}
%layer (p: (s32[])) -> (s32[]) {
  %g = (bf16[2,4]{1,0}, bf16[8,4]{1,0}) all-gather-start(%w), backend_config={"is_sync":false}
  %whole = bf16[8,4]{1,0} all-gather-done(%g)
  %s = ((bf16[8,4]{1,0}), bf16[2,4]{1,0}) async-start(%whole), calls=%scatter, backend_config={"is_sync":true}
  ROOT %part = bf16[2,4]{1,0} async-done(%s)
}
%nothing (p: (s32[])) -> (s32[]) {
  ROOT %p = (s32[]) parameter(0)
}
ENTRY %main (p: f32[]) -> f32[] {
  %layers = (s32[]) while(%t), condition=%nothing, body=%layer, backend_config={"known_trip_count":{"n":"3"}}
  %open = (s32[]) while(%t), condition=%nothing, body=%nothing
  %branch = (s32[]) conditional(%i, %t, %t), branch_computations={%nothing, %nothing}
  ROOT %sum = (f32[5]{0}, /*index=1*/f32[]) all-reduce(%a, %b), to_apply=%add
}
"""


def test_collectives_are_counted_through_loops_and_waits_for_the_host_are_found():
    schedule = read_schedule(TEXT)
    assert [(found.kind, found.bytes, found.is_in_loop, found.overlaps) for found in schedule.collectives] == [
        ("all-gather", 3 * 64, True, True),
        ("reduce-scatter", 3 * 16, True, False),
        ("all-reduce", 24, False, False),
    ]
    assert schedule.host_waits == 2
