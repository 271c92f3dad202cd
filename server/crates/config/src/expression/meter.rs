//! Limits the cost of an expression. An iteration limit is not enough, since a short expression can
//! double a value repeatedly. So each value that is copied or operated on is charged by its size.

use std::{cell::Cell, mem};

use cel::{
    Env, ExecutionError, IdedExpr,
    common::{
        ast::{CallExpr, EntryExpr, Expr, operators},
        functions::Function,
        types::{CelBytes, CelList, CelMap, CelOptional, CelString, DYN_TYPE},
        value::{CowVal, Val},
    },
};
use runlog_common::{cost, cost::BYTE_NANOS};

/// The cost limit of one evaluation, roughly in bytes of memory accessed.
const BUDGET: u64 = 256 << 20;
pub const VALUE_COST: u64 = 64;
/// These names are not valid identifiers, so an expression cannot call them.
const CHARGE_VALUE: &str = "@value";
const CHARGE_ITERATION: &str = "@iterate";
const CHARGE_SIZE: &str = "@length";

thread_local! {
    /// The remaining budget of the current evaluation, or `None` once it is exceeded. Thread-local,
    /// since the interpreter passes no state to functions and an evaluation never changes threads.
    static REMAINING_BUDGET: Cell<Option<u64>> = const { Cell::new(None) };
}

type MeteredResult<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;

/// Runs one evaluation. It fails if it exceeded the budget, even if `||` suppressed that error.
pub fn run_metered<T>(evaluate: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    REMAINING_BUDGET.set(Some(BUDGET));
    let result = evaluate();
    REMAINING_BUDGET
        .get()
        .map_or_else(|| Err("it handles more data than an expression may".into()), |_| result)
}

pub fn charge_cost(cost: u64) -> Result<(), ExecutionError> {
    let remaining_budget =
        REMAINING_BUDGET.get().and_then(|remaining_budget| remaining_budget.checked_sub(cost));
    REMAINING_BUDGET.set(remaining_budget.filter(|_| cost::charge_cost(cost * BYTE_NANOS).is_ok()));
    REMAINING_BUDGET.get().map(drop).ok_or(ExecutionError::Interrupted)
}

pub fn register_functions(environment: &mut Env) {
    let meters: [(_, Function); 3] = [
        (CHARGE_VALUE, charge_value),
        (CHARGE_ITERATION, charge_iteration),
        (CHARGE_SIZE, charge_size),
    ];
    for (name, meter) in meters {
        environment
            .add_overload(name, name, vec![DYN_TYPE], meter)
            .expect("the function name is unique");
    }
}

/// Instruments `root` so that it charges for its operations and its result.
pub fn instrument_expression(root: &mut IdedExpr) {
    wrap_with_charge(root, CHARGE_VALUE);
}

fn wrap_with_charge(node: &mut IdedExpr, function: &str) {
    instrument_operands(node);
    // The interpreter appends to `@result + [..]` in place only if that AST pattern is unchanged.
    let is_exempt = match &node.expr {
        Expr::Ident(name) => name.starts_with('@'),
        Expr::List(list) => function == CHARGE_VALUE && !list.elements.is_empty(),
        _ => false,
    };
    if !is_exempt {
        let inner = mem::take(node);
        node.id = inner.id;
        node.expr =
            Expr::Call(CallExpr { func_name: function.into(), target: None, args: vec![inner] });
    }
}

fn instrument_operands(node: &mut IdedExpr) {
    match &mut node.expr {
        Expr::Call(call) => {
            let operands = call.target.as_deref_mut().into_iter().chain(&mut call.args);
            for (index, operand) in operands.enumerate() {
                match (call.func_name.as_str(), index) {
                    ("size", _) => wrap_with_charge(operand, CHARGE_SIZE),
                    // These operands are forwarded, in whole or in part, to a node that charges for
                    // them.
                    (operators::INDEX, 0) | (operators::CONDITIONAL, 1..) => {
                        instrument_operands(operand)
                    }
                    _ => wrap_with_charge(operand, CHARGE_VALUE),
                }
            }
        }
        Expr::Comprehension(comprehension) => {
            wrap_with_charge(&mut comprehension.iter_range, CHARGE_ITERATION);
            instrument_operands(&mut comprehension.loop_step);
            instrument_operands(&mut comprehension.result);
        }
        Expr::List(list) => {
            list.elements.iter_mut().for_each(|item| wrap_with_charge(item, CHARGE_VALUE))
        }
        Expr::Map(map) => {
            for entry in &mut map.entries {
                if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                    wrap_with_charge(&mut entry.key, CHARGE_VALUE);
                    wrap_with_charge(&mut entry.value, CHARGE_VALUE);
                }
            }
        }
        Expr::Select(select) => instrument_operands(&mut select.operand),
        Expr::Ident(_) | Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => {}
    }
}

fn charge_recursively(value: &dyn Val) -> Result<(), ExecutionError> {
    charge_cost(VALUE_COST)?;
    if let Some(text) = value.downcast_ref::<CelString>() {
        charge_cost(text.inner().len() as u64)
    } else if let Some(bytes) = value.downcast_ref::<CelBytes>() {
        charge_cost(bytes.inner().len() as u64)
    } else if let Some(list) = value.downcast_ref::<CelList>() {
        list.inner().iter().try_for_each(|item| charge_recursively(&**item))
    } else if let Some(map) = value.downcast_ref::<CelMap>() {
        let mut entries = map.inner().iter();
        entries.try_for_each(|(key, value)| {
            charge_recursively(key.inner()).and(charge_recursively(&**value))
        })
    } else {
        value
            .downcast_ref::<CelOptional>()
            .and_then(CelOptional::option)
            .map_or(Ok(()), charge_recursively)
    }
}

fn charge_value<'b, 'v>(mut operands: Vec<CowVal<'b, 'v>>) -> MeteredResult<'b, 'v> {
    let value = operands.swap_remove(0);
    charge_recursively(value.as_ref()).map(|()| value)
}

/// `size` is O(1) for a list or a map, but linear for a string.
fn charge_size<'b, 'v>(mut operands: Vec<CowVal<'b, 'v>>) -> MeteredResult<'b, 'v> {
    let value = operands.swap_remove(0);
    let byte_count = value.downcast_ref::<CelString>().map_or(0, |text| text.inner().len());
    charge_cost(VALUE_COST + byte_count as u64).map(|()| value)
}

/// Returns a map's keys sorted, so that no result depends on hash order.
fn charge_iteration<'b, 'v>(operands: Vec<CowVal<'b, 'v>>) -> MeteredResult<'b, 'v> {
    let value = charge_value(operands)?;
    let Some(map) = value.downcast_ref::<CelMap>() else { return Ok(value) };
    let mut keys: Vec<_> = map.inner().keys().collect();
    keys.sort_unstable();
    let keys: Vec<_> = keys.into_iter().map(|key| key.inner().clone_as_boxed()).collect();
    Ok(CowVal::owned(CelList::from(keys)))
}
