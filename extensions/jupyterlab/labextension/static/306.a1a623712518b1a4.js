"use strict";(self.rspackChunknn_workbench_jupyterlab=self.rspackChunknn_workbench_jupyterlab||[]).push([[306],{918(e,t,r){var o=r(601),n=r.n(o),a=r(933),i=(r.n(a))()(n());i.push([e.id,`.wb-tab {
  display: flex;
  flex-direction: column;
  overflow: auto;
  outline: none;
  background: var(--jp-layout-color1);
  color: var(--jp-ui-font-color1);
  font: var(--jp-ui-font-size1) / 1.4 var(--jp-ui-font-family);
}

.wb-tab-form,
.wb-tab-notice {
  display: flex;
  flex: none;
  align-items: center;
  gap: 6px 16px;
  padding: 6px 10px;
  border-bottom: 1px solid var(--jp-border-color2);
}

.wb-tab-form {
  flex-wrap: wrap;
  background: color-mix(in srgb, var(--jp-ui-font-color0) 3.5%, var(--jp-layout-color1));
}

.wb-tab-axes {
  display: contents;
}

.wb-tab-form label,
.wb-tab-buttons {
  display: flex;
  align-items: center;
  gap: 6px;
  white-space: nowrap;
}

.wb-tab-axes span {
  max-width: 16em;
  overflow: hidden;
  text-overflow: ellipsis;
}

.wb-tab-inputs {
  flex: 1 1 15em;
  max-width: 24em;
}

:is(.wb-tab-form, .wb-tab-notice) :is(input, button, select) {
  box-sizing: border-box;
  margin: 0;
  padding: 2px 7px;
  border: 1px solid var(--jp-border-color1);
  border-radius: 5px;
  background: var(--jp-layout-color1);
  color: inherit;
  font: inherit;
  accent-color: var(--jp-brand-color1);
}

:is(.wb-tab-form, .wb-tab-notice) button {
  padding-inline: 12px;
  white-space: nowrap;
  cursor: pointer;
}

:is(.wb-tab-form, .wb-tab-notice) button:hover {
  filter: brightness(0.94);
}

:is(.wb-tab-form, .wb-tab-notice) :focus-visible {
  outline: 2px solid var(--jp-brand-color1);
  outline-offset: 1px;
}

.wb-tab-form button.wb-tab-primary {
  border-color: var(--jp-brand-color1);
  background: var(--jp-brand-color1);
  color: var(--jp-ui-inverse-font-color0);
}

.wb-tab-form .wb-tab-axes input {
  width: 5.2em;
}

.wb-tab-form .wb-tab-inputs input {
  flex: 1;
  width: 0;
}

.wb-tab-form select {
  width: 11.5em;
  cursor: pointer;
}

.wb-tab-form ::placeholder {
  color: var(--jp-ui-font-color2);
}

.wb-tab-form :disabled {
  opacity: 0.5;
  pointer-events: none;
}

.wb-tab-notice {
  gap: 10px;
  min-height: 37px;
}

.wb-tab-notice[role="alert"] {
  background: color-mix(in srgb, var(--jp-error-color1) 10%, var(--jp-layout-color1));
}

.wb-tab-notice::before {
  flex: none;
  color: var(--jp-error-color1);
  content: "✖";
}

.wb-tab-notice[role="status"]::before {
  width: 10px;
  height: 10px;
  border: 2px solid var(--jp-border-color2);
  border-top-color: var(--jp-brand-color1);
  border-radius: 50%;
  content: "";
}

@media (prefers-reduced-motion: no-preference) {
  .wb-tab-notice[role="status"]::before {
    animation: wb-tab-turn 1s linear infinite;
  }
}

@keyframes wb-tab-turn {
  to {
    rotate: 1turn;
  }
}

.wb-tab-message {
  flex: 1;
  overflow-wrap: anywhere;
  font-variant-numeric: tabular-nums;
  user-select: text;
}

.wb-tab > [hidden] {
  display: none;
}

.wb-tab-stage {
  flex: 1 0 320px;
}

/* The viewer fills the stage, whatever the widget manager wraps it in. Its height in a notebook is inline. */
.wb-tab-stage .lm-Widget {
  position: static;
  contain: none;
}

.wb-tab-stage .wb {
  position: absolute;
  inset: 0;
  /* biome-ignore lint/complexity/noImportantStyles: nothing else overrides an inline style. */
  height: auto !important;
  border: none;
  border-radius: 0;
  resize: none;
}

.wb-saved img {
  max-width: 100%;
}

.wb-saved-note {
  margin: 0 0 4px;
  color: var(--jp-ui-font-color2);
  font: var(--jp-ui-font-size1) var(--jp-ui-font-family);
}
`,""]),r.d(t,{},{A:i})},933(e){e.exports=function(e){var t=[];return t.toString=function(){return this.map(function(t){var r="",o=void 0!==t[5];return t[4]&&(r+="@supports (".concat(t[4],") {")),t[2]&&(r+="@media ".concat(t[2]," {")),o&&(r+="@layer".concat(t[5].length>0?" ".concat(t[5]):""," {")),r+=e(t),o&&(r+="}"),t[2]&&(r+="}"),t[4]&&(r+="}"),r}).join("")},t.i=function(e,r,o,n,a){"string"==typeof e&&(e=[[null,e,void 0]]);var i={};if(o)for(var s=0;s<this.length;s++){var c=this[s][0];null!=c&&(i[c]=!0)}for(var l=0;l<e.length;l++){var p=[].concat(e[l]);o&&i[p[0]]||(void 0!==a&&(void 0===p[5]||(p[1]="@layer".concat(p[5].length>0?" ".concat(p[5]):""," {").concat(p[1],"}")),p[5]=a),r&&(p[2]&&(p[1]="@media ".concat(p[2]," {").concat(p[1],"}")),p[2]=r),n&&(p[4]?(p[1]="@supports (".concat(p[4],") {").concat(p[1],"}"),p[4]=n):p[4]="".concat(n)),t.push(p))}},t}},601(e){e.exports=function(e){return e[1]}},705(e,t,r){r.r(t);var o=r(72),n=r.n(o),a=r(825),i=r.n(a),s=r(659),c=r.n(s),l=r(56),p=r.n(l),b=r(540),u=r.n(b),d=r(113),f=r.n(d),m=r(918),v={};v.styleTagTransform=f(),v.setAttributes=p(),v.insert=c().bind(null,"head"),v.domAPI=i(),v.insertStyleElement=u(),n()(m.A,v);let w=m.A&&m.A.locals?m.A.locals:void 0;r.d(t,{},{default:w})},72(e){var t=[];function r(e){for(var r=-1,o=0;o<t.length;o++)if(t[o].identifier===e){r=o;break}return r}function o(e,o){for(var n={},a=[],i=0;i<e.length;i++){var s=e[i],c=o.base?s[0]+o.base:s[0],l=n[c]||0,p="".concat(c," ").concat(l);n[c]=l+1;var b=r(p),u={css:s[1],media:s[2],sourceMap:s[3],supports:s[4],layer:s[5]};if(-1!==b)t[b].references++,t[b].updater(u);else{var d=function(e,t){var r=t.domAPI(t);return r.update(e),function(t){t?(t.css!==e.css||t.media!==e.media||t.sourceMap!==e.sourceMap||t.supports!==e.supports||t.layer!==e.layer)&&r.update(e=t):r.remove()}}(u,o);o.byIndex=i,t.splice(i,0,{identifier:p,updater:d,references:1})}a.push(p)}return a}e.exports=function(e,n){var a=o(e=e||[],n=n||{});return function(e){e=e||[];for(var i=0;i<a.length;i++){var s=r(a[i]);t[s].references--}for(var c=o(e,n),l=0;l<a.length;l++){var p=r(a[l]);0===t[p].references&&(t[p].updater(),t.splice(p,1))}a=c}}},659(e){var t={};e.exports=function(e,r){var o=function(e){if(void 0===t[e]){var r=document.querySelector(e);if(window.HTMLIFrameElement&&r instanceof window.HTMLIFrameElement)try{r=r.contentDocument.head}catch(e){r=null}t[e]=r}return t[e]}(e);if(!o)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");o.appendChild(r)}},540(e){e.exports=function(e){var t=document.createElement("style");return e.setAttributes(t,e.attributes),e.insert(t,e.options),t}},56(e,t,r){e.exports=function(e){var t=r.nc;t&&e.setAttribute("nonce",t)}},825(e){e.exports=function(e){if("u"<typeof document)return{update:function(){},remove:function(){}};var t=e.insertStyleElement(e);return{update:function(r){var o,n,a;o="",r.supports&&(o+="@supports (".concat(r.supports,") {")),r.media&&(o+="@media ".concat(r.media," {")),(n=void 0!==r.layer)&&(o+="@layer".concat(r.layer.length>0?" ".concat(r.layer):""," {")),o+=r.css,n&&(o+="}"),r.media&&(o+="}"),r.supports&&(o+="}"),(a=r.sourceMap)&&"u">typeof btoa&&(o+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(a))))," */")),e.styleTagTransform(o,t,e.options)},remove:function(){var e;null===(e=t).parentNode||e.parentNode.removeChild(e)}}}},113(e){e.exports=function(e,t){if(t.styleSheet)t.styleSheet.cssText=e;else{for(;t.firstChild;)t.removeChild(t.firstChild);t.appendChild(document.createTextNode(e))}}}}]);