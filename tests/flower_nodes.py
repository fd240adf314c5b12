"""Keys and a roster for Flower nodes, and a grid that calls their app in this process."""

from copy import deepcopy

import tomli_w
from flwr.app import Context, RecordDict

import securefed


def write_roster(folder, count, **tables):
    """Gives each node's config."""
    members, configs = {}, []
    for number in range(count):
        identity = securefed.Identity.generate()
        identity.save(key := folder / f"node-{number}.pem")
        members[f"site-{number}"] = identity.public.text
        configs.append(
            {
                "partition-id": number,
                "securefed-key": str(key),
                "securefed-roster": str(folder / "roster.toml"),
            }
        )
    (folder / "roster.toml").write_text(tomli_w.dumps({"members": members, **tables}))
    return configs


class DirectGrid:
    """`edit(node, exchange, message)` may change a node's copy of a message, or lose it by giving None."""

    def __init__(self, app, configs, edit=lambda node, exchange, message: message):
        self.app, self.edit, self.replies, self.exchanges = app, edit, [], 0
        self.contexts = {
            node: Context(1, node, own, RecordDict(), {}) for node, own in enumerate(configs, 10)
        }

    def get_node_ids(self):
        return list(self.contexts)

    def send_and_receive(self, messages, timeout=None):
        self.exchanges, before = self.exchanges + 1, len(self.replies)
        for message in messages:
            node = message.metadata.dst_node_id
            if own := self.edit(node, self.exchanges, deepcopy(message)):
                self.replies.append(self.app(own, self.contexts[node]))
        return self.replies[before:]
