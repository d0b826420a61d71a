"""When crashes make a model wait, in the simulator."""

from tests.support.hypothetical import ask, process_of, small, world_of


def test_a_model_that_answers_between_its_crashes_never_waits_out_a_pause():
    world, waits_s = world_of({"m": small()}), []
    world.run_until(0)
    for _ in range(10):
        [request] = world.play([ask(world.clock.now, "m")])
        waits_s.append(request.ended_at - request.arrival.time_s)
        world.run_until(world.clock.now + 2.5)
        host, process = process_of(world, "m")
        host.kill(process)
        world.run_until(world.clock.now + 0.5)
    assert max(waits_s) < waits_s[0] + 1
