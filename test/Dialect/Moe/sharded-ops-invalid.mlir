// RUN: moe-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{expected ep (0) to be between 1 and 1024}}
module attributes {moe.mesh = #moe.mesh<ep = 0, tp = 1, tokens = split>} {}

// -----

// expected-error @below {{expected tp (1025) to be between 1 and 1024}}
module attributes {moe.mesh = #moe.mesh<ep = 1, tp = 1025, tokens = split>} {}

// -----

// expected-error @below {{expected the ranks (2048) to be between 1 and 1024}}
module attributes {moe.mesh = #moe.mesh<ep = 64, tp = 32, tokens = split>} {}

// -----

// expected-error @+2 {{to be one of: replicated, split}}
// expected-error @+1 {{failed to parse Moe_MeshAttr parameter 'tokens'}}
module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = shared>} {}

// -----

// expected-error @below {{expected moe.mesh to be a #moe.mesh}}
module attributes {moe.mesh = 2} {}

// -----

// expected-error @below {{expected moe.dispatcher to be a string}}
func.func private @f() attributes {moe.dispatcher = 1}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  // expected-error @below {{expected an axis and a whole size for each of the 2 dimensions}}
  moe.weight @w : tensor<4x4xf32> shard <[ep] of [8, 4]>
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  // expected-error @below {{expected an axis and a whole size for each of the 2 dimensions}}
  moe.weight @w : tensor<4x4xf32> shard <[ep, none] of [8]>
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  // expected-error @below {{expected 2 parts of 4 to cover the whole size 9}}
  moe.weight @w : tensor<4x4xf32> shard <[ep, none] of [9, 4]>
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 3, tokens = split>} {
  // expected-error @below {{expected 6 parts of 4 to cover the whole size 0}}
  moe.weight @w : tensor<4x4xf32> shard <[all, none] of [0, 4]>
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  // expected-error @below {{expected 2 parts of 1048576 to cover the whole size 1048577}}
  moe.weight @w : tensor<1048576xf32> shard <[ep] of [1048577]>
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  // expected-error @below {{expected 1 parts of 4 to cover the whole size 3}}
  moe.weight @w : tensor<4x4xf32> shard <[ep, none] of [8, 3]>
}

// -----

// Without a mesh, there is one rank.
// expected-error @below {{expected 1 parts of 4 to cover the whole size 8}}
moe.weight @w : tensor<4xf32> shard <[ep] of [8]>

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  moe.weight @a : tensor<4x4xf32> shard <[ep, none] of [8, 4]>
  moe.weight @b : tensor<4x4xf32>
  // expected-error @below {{expected weights that are sharded alike}}
  moe.packed_weight @p = [@a, @b] layout <rows = 4, depth = 1, interleave = 2>
}

// -----

func.func @sum_of_ids(%ids: tensor<?x2xi32>) {
  // expected-error @below {{must be a ?xN tensor of bf16, f16 or f32}}
  %y = moe.all_reduce %ids : tensor<?x2xi32>
  return
}

// -----

func.func @static_token_count(%x: tensor<3x4xf32>) {
  // expected-error @below {{must be a ?xN tensor of bf16, f16, f32 or i32}}
  %y = moe.split %x : tensor<3x4xf32>
  return
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @unknown_dispatcher(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    // expected-error @below {{expected one of [all_gather, all_to_all, low_latency]}}
    %trip, %in:2 = moe.send local %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @no_dispatcher(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    // expected-error @below {{expected a limit for each dispatcher but the last}}
    %out:3 = "moe.send"(%ids, %x) <{dispatchers = array<i32>, limits = array<i64>, slots = 2}>
        : (tensor<?x2xi32>, tensor<?x4xf32>) -> (!moe.plan, tensor<?x2xi32>, tensor<?x4xf32>)
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @unknown_number(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    // expected-error @below {{expected a limit for each dispatcher but the last}}
    %out:3 = "moe.send"(%ids, %x) <{dispatchers = array<i32: 3>, limits = array<i64>, slots = 2}>
        : (tensor<?x2xi32>, tensor<?x4xf32>) -> (!moe.plan, tensor<?x2xi32>, tensor<?x4xf32>)
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @equal_limits(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    // expected-error @below {{expected limits that are increasing powers of two}}
    %trip, %in:2 = moe.send low_latency up_to 4, all_gather up_to 4, all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @odd_limit(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    // expected-error @below {{expected limits that are increasing powers of two}}
    %trip, %in:2 = moe.send low_latency up_to 3, all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @no_payload(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    // expected-error @below {{expected a payload, and at most 16384 slots}}
    %out:2 = "moe.send"(%ids) <{dispatchers = array<i32: 0>, limits = array<i64>, slots = 2}>
        : (tensor<?x2xi32>) -> (!moe.plan, tensor<?x2xi32>)
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @too_many_slots(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    // expected-error @below {{expected a payload, and at most 16384 slots}}
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 16385 : tensor<?x2xi32>, tensor<?x4xf32>
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @no_slots(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    // expected-error @below {{attribute 'slots' failed to satisfy constraint}}
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 0 : tensor<?x2xi32>, tensor<?x4xf32>
    return
  }
}

// -----

func.func @one_rank(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  // expected-error @below {{expected a moe.mesh of several ranks}}
  %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
  return
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @gather_by_trip(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    // expected-error @below {{expected only a moe.reply and an unweighted moe.combine to use the trip}}
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    %rows = moe.gather %x, %trip : tensor<?x4xf32> -> !moe.rows<2, 4xf32>
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @weighted_trip(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>, %w: tensor<?x2xf32>) {
    // expected-error @below {{expected only a moe.reply and an unweighted moe.combine to use the trip}}
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    %rows, %plan = moe.dispatch %in#1 by own %in#0 : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<2, 4xf32>
    %part = moe.combine %rows, %plan : !moe.rows<2, 4xf32> -> tensor<?x4xf32>
    %back = moe.reply %part, %trip : tensor<?x4xf32> -> !moe.rows<2, 4xf32>
    %y = moe.combine %back, %w, %trip : !moe.rows<2, 4xf32>, tensor<?x2xf32> -> tensor<?x4xf32>
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @reply_by_plan(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    %rows, %plan = moe.dispatch %in#1 by own %in#0 : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<2, 4xf32>
    %part = moe.combine %rows, %plan : !moe.rows<2, 4xf32> -> tensor<?x4xf32>
    // expected-error @below {{expected the trip of a moe.send}}
    %back = moe.reply %part, %plan : tensor<?x4xf32> -> !moe.rows<2, 4xf32>
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @reply_without_sum(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    // expected-error @below {{expected to be the only user of a moe.combine}}
    %back = moe.reply %in#1, %trip : tensor<?x4xf32> -> !moe.rows<2, 4xf32>
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @sum_with_another_user(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    %rows, %plan = moe.dispatch %in#1 by own %in#0 : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<2, 4xf32>
    %part = moe.combine %rows, %plan : !moe.rows<2, 4xf32> -> tensor<?x4xf32>
    // expected-error @below {{expected to be the only user of a moe.combine}}
    %back = moe.reply %part, %trip : tensor<?x4xf32> -> !moe.rows<2, 4xf32>
    %other = moe.all_reduce %part : tensor<?x4xf32>
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 3, tokens = split>} {
  func.func @groups_are_not_ranks(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    %rows, %plan = moe.dispatch %in#1 by own %in#0 : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<2, 4xf32>
    %part = moe.combine %rows, %plan : !moe.rows<2, 4xf32> -> tensor<?x4xf32>
    // expected-error @below {{expected rows in the plan's 6 groups}}
    %back = moe.reply %part, %trip : tensor<?x4xf32> -> !moe.rows<2, 4xf32>
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @reply_of_another_type(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    %rows, %plan = moe.dispatch %in#1 by own %in#0 : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<2, 4xf32>
    %part = moe.combine %rows, %plan : !moe.rows<2, 4xf32> -> tensor<?x4xf32>
    // expected-error @below {{expected rows of the tokens' element type}}
    %back = moe.reply %part, %trip : tensor<?x4xf32> -> !moe.rows<2, 4xf16>
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @reply_of_another_width(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    %rows, %plan = moe.dispatch %in#1 by own %in#0 : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<2, 4xf32>
    %part = moe.combine %rows, %plan : !moe.rows<2, 4xf32> -> tensor<?x4xf32>
    // expected-error @below {{expected the result's width (8) to be the input's (4)}}
    %back = moe.reply %part, %trip : tensor<?x4xf32> -> !moe.rows<2, 8xf32>
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @map_of_a_reply(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    %rows, %plan = moe.dispatch %in#1 by own %in#0 : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<2, 4xf32>
    %part = moe.combine %rows, %plan : !moe.rows<2, 4xf32> -> tensor<?x4xf32>
    // expected-error @below {{expected only a moe.combine to use the rows}}
    %back = moe.reply %part, %trip : tensor<?x4xf32> -> !moe.rows<2, 4xf32>
    %copy = moe.map (%a = %back) : !moe.rows<2, 4xf32> -> !moe.rows<2, 4xf32> {
      moe.yield %a
    }
    return
  }
}

// -----

module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
  func.func @replies_apart(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
    %trip, %in:2 = moe.send all_to_all %ids, %x slots 2 : tensor<?x2xi32>, tensor<?x4xf32>
    %rows, %plan = moe.dispatch %in#1 by own %in#0 : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<2, 4xf32>
    %part = moe.combine %rows, %plan : !moe.rows<2, 4xf32> -> tensor<?x4xf32>
    %back = moe.reply %part, %trip : tensor<?x4xf32> -> !moe.rows<2, 4xf32>
    // expected-error @below {{expected the terms of a moe.dispatch to fill a result}}
    %y = moe.combine apart %back, %trip : !moe.rows<2, 4xf32> -> tensor<?x8xf32>
    return
  }
}

// -----

moe.weight @replicas : tensor<4x2xf32> state
moe.weight @loads : tensor<4xi32> state
func.func @replicas_of_floats(%ids: tensor<?x2xi32>) {
  // expected-error @below {{expected @replicas to hold i32}}
  %slots = moe.place %ids, @replicas, @loads : tensor<?x2xi32>
  return
}

// -----

moe.weight @replicas : tensor<4xi32> state
moe.weight @loads : tensor<4xi32> state
func.func @replicas_in_a_vector(%ids: tensor<?x2xi32>) {
  // expected-error @below {{expected @replicas to be a 'tensor<?x?xi32>'}}
  %slots = moe.place %ids, @replicas, @loads : tensor<?x2xi32>
  return
}

// -----

moe.weight @replicas : tensor<4x2xi32> state
moe.weight @loads : tensor<8xi32> state
func.func @loads_of_other_experts(%ids: tensor<?x2xi32>) {
  // expected-error @below {{expected @loads to be a 'tensor<4xi32>'}}
  %slots = moe.place %ids, @replicas, @loads : tensor<?x2xi32>
  return
}

// -----

moe.weight @replicas : tensor<4x2xi32>
moe.weight @loads : tensor<4xi32> state
func.func @stored_replicas(%ids: tensor<?x2xi32>) {
  // expected-error @below {{expected the replicas and the loads to be state}}
  %slots = moe.place %ids, @replicas, @loads : tensor<?x2xi32>
  return
}

// -----

moe.weight @replicas : tensor<4x2xi32> state
moe.weight @loads : tensor<4xi32>
func.func @stored_loads(%ids: tensor<?x2xi32>) {
  // expected-error @below {{expected the replicas and the loads to be state}}
  %slots = moe.place %ids, @replicas, @loads : tensor<?x2xi32>
  return
}
