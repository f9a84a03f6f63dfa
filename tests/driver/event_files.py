"""Reads a trial's TensorBoard files in the order in which TensorBoard does."""

from tensorboardX.proto.event_pb2 import Event


def curve_in(folder, key):
    points = []
    for file in sorted(folder.glob("events.out.tfevents.*")):
        data = file.read_bytes()
        while len(data) >= (end := 16 + int.from_bytes(data[:8], "little")):
            event, data = Event.FromString(data[12 : end - 4]), data[end:]
            points += [
                (event.step, v.simple_value) for v in event.summary.value if v.tag == f"ray/tune/{key}"
            ]
    return points
