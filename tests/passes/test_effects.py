from tilewright import ir
from tilewright.analysis.effects import Aliasing, accessed, effects_within, origins
from tilewright.ir.parser import parse

PING_PONG = """kernel "k"(%a: *f32, %b: *f32, %c: *f32 {disjoint=True}, %unused: *f32, %n: i32) {
  %p, %q = for %n, %n, %n, inits=(%a, %b)
  body(%i: i32, %source: *f32, %sink: *f32) {
    %v = load %c
    store %sink, %v
    yield %sink, %source
  }
  %w = load %a
  %x = load %unused
}
"""


def test_origins_follow_pointers_round_a_loop():
    kernel = parse(PING_PONG)
    loop = kernel.body.ops[0]
    assert [origins(kernel)[value] for value in (*loop.carried, *loop.results)] == [{0, 1}] * 4
    assert accessed(kernel) == ({0, 2, 3}, {0, 1})
    assert effects_within(loop) == ir.Effect.READ | ir.Effect.WRITE


def test_only_the_launcher_can_tell_arguments_apart():
    kernel = parse(PING_PONG)
    from_c, store, from_a, from_unused = (op for op in kernel.walk() if isinstance(op, ir.Access))
    may_alias = Aliasing(kernel).may_alias
    assert [may_alias(store, load) for load in (from_c, from_a, from_unused)] == [False, True, True]
    assert may_alias(from_c, from_c)


def test_a_pointer_from_an_integer_may_point_anywhere():
    kernel = parse("""kernel "k"(%table: *i64 {disjoint=True}, %n: i64, %other: *i8) {
      %address = load %table
      %p = bitcast %address, to=*i64
      store %p, %n
    }""")
    load, bitcast, store = kernel.body.ops
    assert origins(kernel)[bitcast.result] is None
    assert accessed(kernel).written == {0, 2}
    assert Aliasing(kernel).may_alias(load, store)


def test_assembly_may_write_through_any_address_that_it_could_know():
    kernel = parse("""kernel "k"(%a: *i32, %b: *i32, %c: *i32) {
      %address = bitcast %a, to=u64
      %r = inline_asm args=(%address, %b), text="", constraints="=r,l,l", dtypes=(i32), shape=(), pure=False
      %v = load %c
    }""")
    assert accessed(kernel) == ({0, 1, 2}, {0, 1})
