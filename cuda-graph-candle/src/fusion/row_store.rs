//! Laying out a store that has reductions, so that each thread needs only those of its own row.

use super::terms::{ELEMENT, Rows, Store, Term, TermId, Terms};

/// A store whose terms have reductions, as it is computed: with one thread for each element of their matrix.
pub(super) struct RowStore {
    pub(super) matrix: Rows,
    pub(super) store: Store,
    /// Whether the store has one result for each row, which that row's first thread writes.
    pub(super) is_per_row: bool,
}

/// Gives `Some(None)` for a store with no reduction. Gives `None` if a thread would need the reduction of another row
/// than its own.
pub(super) fn rows_of(store: &Store, terms: &mut Terms) -> Option<Option<RowStore>> {
    let Some(&(matrix, _)) = reductions(store, terms).first() else {
        return Some(None);
    };
    let own_row = terms.add(Term::Quotient(ELEMENT, matrix.columns));
    let mut store = store.clone();
    let is_per_row = store.count == matrix.rows;
    if is_per_row {
        for term in store.terms_mut() {
            *term = terms.at(*term, own_row);
        }
    }
    let is_own =
        |&(other, row): &(Rows, TermId)| other == matrix && (row == own_row || matrix.rows == 1);
    let fits = (is_per_row || store.count == matrix.rows * matrix.columns)
        && reductions(&store, terms).iter().all(is_own);
    fits.then_some(Some(RowStore {
        matrix,
        store,
        is_per_row,
    }))
}

/// The matrix and the row of each reduction among a store's terms.
fn reductions(store: &Store, terms: &Terms) -> Vec<(Rows, TermId)> {
    let reduction = |id| match terms[id] {
        Term::Reduce { matrix, row, .. } => Some((matrix, row)),
        _ => None,
    };
    let all = terms.closure(store.terms());
    all.into_iter().filter_map(reduction).collect()
}
