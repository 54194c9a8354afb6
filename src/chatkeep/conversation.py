"""One conversation."""

from chatkeep._ops import append, erase, pauses, prune, read
from chatkeep._ops import approvals as approvals_ops
from chatkeep._ops import claims as claims_ops
from chatkeep._ops import compact as compact_ops
from chatkeep._ops import copy as copy_ops
from chatkeep._ops import fit as fit_ops
from chatkeep._ops import info as info_ops
from chatkeep._ops import revise as revise_ops
from chatkeep._ops import window as window_ops
from chatkeep._ops.handle import Handle
from chatkeep.plans import twins


class Conversation(Handle):
    """A handle from `store.conversation(id)`. Making one does no I/O."""

    __slots__ = ()

    add, aadd = twins(append.add)
    messages, amessages = twins(read.messages)
    system_message, asystem_message = twins(read.system_message)
    interactive_messages, ainteractive_messages = twins(read.interactive_messages)
    replace, areplace = twins(revise_ops.replace)
    revise, arevise = twins(revise_ops.revise)

    is_full, ais_full = twins(window_ops.is_full)
    window, awindow = twins(window_ops.window)
    compact, acompact = twins(compact_ops.compact)
    fit, afit = twins(fit_ops.fit)

    pop, apop = twins(erase.pop)
    remove, aremove = twins(erase.remove)
    remove_oldest, aremove_oldest = twins(erase.remove_oldest)
    remove_system_message, aremove_system_message = twins(erase.remove_system_message)
    clear, aclear = twins(erase.clear)
    delete, adelete = twins(erase.delete)

    update, aupdate = twins(info_ops.update)
    info, ainfo = twins(info_ops.info)
    copy, acopy = twins(copy_ops.copy)
    prune_checkpoints, aprune_checkpoints = twins(prune.prune_conversation)

    put_checkpoint, aput_checkpoint = twins(pauses.put_checkpoint)
    get_checkpoint, aget_checkpoint = twins(pauses.get_checkpoint)
    take_checkpoint, atake_checkpoint = twins(pauses.take_checkpoint)
    remove_checkpoint, aremove_checkpoint = twins(pauses.remove_checkpoint)

    request_approval, arequest_approval = twins(approvals_ops.request_approval)
    withdraw_approvals, awithdraw_approvals = twins(approvals_ops.withdraw_approvals)
    claim_approval, aclaim_approval = twins(approvals_ops.claim_approval)
    start_call, astart_call = twins(claims_ops.start_call)
    finish_call, afinish_call = twins(claims_ops.finish_call)
    release_claim, arelease_claim = twins(claims_ops.release_claim)
    claims, aclaims = twins(claims_ops.claims)
    approvals, aapprovals = twins(approvals_ops.approvals)

    def __repr__(self) -> str:
        return f"Conversation({self.id!r}, user_id={self.user_id!r})"
