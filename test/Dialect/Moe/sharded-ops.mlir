// RUN: moe-opt %s | moe-opt | FileCheck %s
// RUN: moe-opt %s --mlir-print-op-generic | moe-opt | FileCheck %s
// RUN: moe-opt %s --cse --canonicalize | FileCheck %s --check-prefix=KEPT

!tokens = tensor<?x8xbf16>
!ids = tensor<?x2xi32>
!routing = tensor<?x2xf32>

// CHECK-LABEL: module @replicated
// CHECK-SAME:    moe.mesh = #moe.mesh<ep = 3, tp = 2, tokens = replicated>
module @replicated attributes {moe.mesh = #moe.mesh<ep = 3, tp = 2, tokens = replicated>} {
  // CHECK: @up : tensor<3x8x8xbf16> from "gate_up" part 1 of 2 shard <[ep, tp, none] of [8, 13, 8]>
  moe.weight @up : tensor<3x8x8xbf16> from "gate_up" part 1 of 2 shard <[ep, tp, none] of [8, 13, 8]>
  // CHECK: @dense : tensor<8x8xbf16> shard <[none, all] of [8, 48]>
  moe.weight @dense : tensor<8x8xbf16> shard <[none, all] of [8, 48]>

  // CHECK-LABEL: func @reduce
  // CHECK:         %[[SUM:.+]] = moe.map (%[[A:.+]] = %
  // CHECK:           %[[EP:.+]] = moe.once ep %[[A]]
  // CHECK:           %[[TP:.+]] = moe.once tp %[[EP]]
  // CHECK:           moe.once all %[[TP]] {note}
  // CHECK:         moe.all_reduce %[[SUM]] : tensor<?x8xbf16>
  func.func @reduce(%x: !tokens) -> !tokens {
    %sum = moe.map (%a = %x) : !tokens -> !tokens {
      %ep = moe.once ep %a
      %tp = moe.once tp %ep
      %all = moe.once all %tp {note}
      moe.yield %all
    }
    %y = moe.all_reduce %sum : !tokens
    return %y : !tokens
  }

  // CHECK-LABEL: func @split_and_join
  // CHECK:         %[[SHARE:.+]] = moe.split %{{.+}} : tensor<?x2xi32>
  // CHECK:         moe.join %[[SHARE]] : tensor<?x2xi32>
  func.func @split_and_join(%ids: !ids) -> !ids {
    %share = moe.split %ids : !ids
    %all = moe.join %share : !ids
    return %all : !ids
  }

  // All ranks must run a collective, so one without users stays.
  // KEPT-LABEL:   func @unused
  // KEPT-NOT:       moe.split
  // KEPT-COUNT-2:   moe.all_reduce
  // KEPT:           moe.join
  // KEPT:           moe.send
  func.func @unused(%x: !tokens, %ids: !ids) {
    %share = moe.split %x : !tokens
    %first = moe.all_reduce %x : !tokens
    %second = moe.all_reduce %x : !tokens
    %all = moe.join %x : !tokens
    %trip, %in:2 = moe.send all_gather %ids, %x slots 3 : !ids, !tokens
    return
  }
}

// CHECK-LABEL: module @split
// CHECK-SAME:    moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>
module @split attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  // CHECK-LABEL: func @there_and_back
  // CHECK-SAME:    (%[[X:.+]]: tensor<?x8xbf16>, %[[IDS:.+]]: tensor<?x2xi32>, %[[W:.+]]: tensor<?x2xf32>)
  // CHECK:         %[[TRIP:.+]], %[[IN:.+]]:3 = moe.send all_to_all %[[IDS]], %[[X]], %[[W]] slots 4
  // CHECK-SAME:      : tensor<?x2xi32>, tensor<?x8xbf16>, tensor<?x2xf32>
  // CHECK:         moe.dispatch %[[IN]]#1 by own %[[IN]]#0 :
  // CHECK:         %[[PART:.+]] = moe.combine %{{.+}}, %[[IN]]#2, %
  // CHECK:         %[[BACK:.+]] = moe.reply %[[PART]], %[[TRIP]] : tensor<?x8xbf16> -> !moe.rows<2, 8xbf16>
  // CHECK:         moe.combine %[[BACK]], %[[TRIP]] {note} : !moe.rows<2, 8xbf16> -> tensor<?x8xbf16>
  func.func @there_and_back(%x: !tokens, %ids: !ids, %w: !routing) -> !tokens {
    %trip, %in:3 = moe.send all_to_all %ids, %x, %w slots 4 : !ids, !tokens, !routing
    %rows, %plan = moe.dispatch %in#1 by own %in#0 : !tokens, !ids -> !moe.rows<4, 8xbf16>
    %part = moe.combine %rows, %in#2, %plan : !moe.rows<4, 8xbf16>, !routing -> !tokens
    %back = moe.reply %part, %trip : !tokens -> !moe.rows<2, 8xbf16>
    %y = moe.combine %back, %trip {note} : !moe.rows<2, 8xbf16> -> !tokens
    return %y : !tokens
  }

  // CHECK-LABEL: func @several_dispatchers
  // CHECK-SAME:    moe.dispatcher = "low_latency"
  // CHECK:         moe.send low_latency up_to 1, all_gather up_to 64, all_to_all %{{.+}} slots 4 peer_memory :
  // CHECK:         moe.sort own %{{.+}} groups 4 : tensor<?x2xi32>
  func.func @several_dispatchers(%x: !tokens, %ids: !ids) attributes {moe.dispatcher = "low_latency"} {
    %trip, %in:2 = moe.send low_latency up_to 1, all_gather up_to 64, all_to_all %ids, %x
        slots 4 peer_memory : !ids, !tokens
    %plan = moe.sort own %in#0 groups 4 : !ids
    return
  }
}
